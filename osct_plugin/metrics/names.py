"""The metrics' names, apart from the code that is slow to import."""

BLEU = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4")
OVERLAP_METRICS = (*BLEU, "METEOR", "ROUGE-L", "CIDEr")
METRICS = (*OVERLAP_METRICS, "bad_endings", "novelty", "repeated_trigrams")
"""Every set of scores has these keys."""
SACREBLEU_METRICS = ("sacreBLEU", "chrF")
WITHOUT_DOWNLOAD = (*METRICS, *SACREBLEU_METRICS)
ALL_METRICS = (*WITHOUT_DOWNLOAD, "match")
NEED_REFERENCES = (*OVERLAP_METRICS, *SACREBLEU_METRICS)
QUICK_METRICS = ("BLEU-1", "BLEU-4", "ROUGE-L", "CIDEr", "bad_endings", "novelty", "repeated_trigrams")
