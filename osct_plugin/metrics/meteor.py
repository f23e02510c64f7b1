"""METEOR 1.5, from the Java program that pycocoevalcap ships, with pycocoevalcap's settings."""

import logging
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pycocoevalcap.meteor import meteor as bundled

logger = logging.getLogger(__name__)

# METEOR prints and parses numbers in the machine's locale unless told otherwise.
_JAVA = ["java", "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]
SECONDS_TO_START, SECONDS_PER_WORD = 300.0, 0.01


def meteor(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float | None:
    """The corpus score of tokenised texts, from 0 to 1, or `None` with the reason logged."""
    # The program wants as many references for every image. It takes the best, so repeats change nothing.
    most = max(map(len, references))
    padded = [texts[min(index, len(texts) - 1)] for texts in references for index in range(most)]
    seconds = SECONDS_TO_START + SECONDS_PER_WORD * sum(len(text.split()) for text in padded)
    jar = Path(bundled.__file__).with_name(bundled.METEOR_JAR)
    with tempfile.TemporaryDirectory() as scratch:
        for name, lines in (("hypotheses", hypotheses), ("references", padded)):
            Path(scratch, name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        command = [*_JAVA, "-jar", str(jar), "hypotheses", "references", "-l", "en", "-norm", "-r", str(most)]
        try:
            run = subprocess.run(command, cwd=scratch, capture_output=True, errors="replace", timeout=seconds)
        except OSError:
            logger.warning("METEOR is left out: it needs Java. Install a Java runtime, such as default-jre.")
            return None
        except subprocess.TimeoutExpired:
            logger.warning("METEOR is left out: Java gave no answer within %d seconds.", seconds)
            return None
    if score := re.search(r"^Final score:\s*(\d\S*)", run.stdout, re.MULTILINE):
        return float(score[1])
    logger.warning(
        "METEOR is left out: Java ended with status %d. %s", run.returncode, run.stderr.strip()[:300]
    )
    return None
