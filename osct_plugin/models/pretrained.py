"""`pretrained`: the language model of the captioner that made the features, with a LoRA adapter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.models import register_model
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from osct_plugin import devices
from osct_plugin.errors import require
from osct_plugin.models import shared_prefix
from osct_plugin.models.base import CaptionDecoder, Captioner, RegionEncoder, Tensors
from osct_plugin.models.layers import Linear
from osct_plugin.models.packing import Packing
from osct_plugin.options import option
from osct_plugin.priors.base import BANNED_LOGIT
from osct_plugin.sources.example import Example
from osct_plugin.text.vocabulary import END, SPECIAL_SYMBOLS, UNWRITTEN
from osct_plugin.vision import captioners
from osct_plugin.vision.origins import Identity, commit_to_load
from osct_plugin.vision.prompts import Prompt

FIRST_ID = len(SPECIAL_SYMBOLS)
"""The id here of the model's token 0."""


@dataclass
class PretrainedConfig(FairseqDataclass):
    prompt: str = option(
        "Describe the photo in one short sentence.",
        "what the model is asked, after the images; {column} is a field",
    )
    lora_rank: int = option(8, "rank of the adapter on the query, value and output projections")


def add_adapter(model: Any, rank: int) -> list[nn.Module]:
    """Put LoRA into a whole captioner's language model, and return the adapter's matrices: A, B, A, B."""
    import peft

    language_model = model.get_decoder()
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj", "o_proj"])
    peft.inject_adapter_in_model(settings, language_model)
    adapted = [layer for layer in language_model.modules() if hasattr(layer, "lora_A")]
    return [matrices["default"].float() for layer in adapted for matrices in (layer.lora_A, layer.lora_B)]


def without_effect(adapter: Tensors) -> Tensors:
    """The weights of an adapter that changes nothing. Its A matrices stay, or it could never learn again."""
    return {
        name: torch.zeros_like(part) if place % 2 else part
        for place, (name, part) in enumerate(adapter.items())
    }


def _laid_out(frozen: Tensor) -> Tensor:
    return devices.by_columns(frozen) if frozen.dtype == torch.float32 else frozen


class RegionsAsTheyAre(RegionEncoder):
    def forward(
        self, features: Tensor, padding_mask: Tensor, reference: Tensor, examples: Sequence[Example] = ()
    ) -> dict[str, Any]:
        return {"regions": features, "present": ~padding_mask, "examples": examples}


class FrozenHead(nn.Module):
    """The model's output layer, in osct's order of tokens: its own end token is the end token."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, end: int) -> None:
        super().__init__()
        bias = torch.zeros(FIRST_ID + len(weight))
        bias[[*UNWRITTEN, FIRST_ID + end]] = BANNED_LOGIT
        weight = torch.cat([weight[end].expand(FIRST_ID, -1), weight])
        self.register_buffer("weight", _laid_out(weight), persistent=False)
        self.register_buffer("bias", bias, persistent=False)

    def forward(self, vectors: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = self.weight.dtype
        return devices.linear(vectors.to(dtype), self.weight, (self.bias if bias is None else bias).to(dtype))


class PretrainedDecoder(CaptionDecoder):
    """Only the adapter is a part of this module, so fairseq saves, averages and optimises nothing else.

    The rest stays in evaluation mode, which switches off the dropout that such models call as a function.
    """

    is_frozen = may_wait = shares_prefixes = True

    def __init__(
        self,
        cfg: PretrainedConfig,
        extractor: Identity,
        dtype: torch.dtype,
        dictionary: Dictionary,
        max_length: int,
    ) -> None:
        import transformers

        name = extractor["name"]
        captioners.check_prompt(name, cfg.prompt, commit_to_load(name, extractor.get("revision")))
        model, processor = (
            captioners.recorded_model(extractor, dtype),
            captioners.recorded_processor(extractor),
        )
        end = captioners.recorded_end_token(extractor, model, processor)
        head = FrozenHead(model.get_output_embeddings().weight.data, end)
        require(
            len(head.weight) == len(dictionary),
            f"--arch pretrained needs the vocabulary of {name}. Prepare without --vocabulary.",
        )
        super().__init__(dictionary, max_length, head)
        self.adapter = nn.ModuleList(add_adapter(model, cfg.lora_rank))
        self._image_token, self._prompt_ids = (
            model.config.image_token_id,
            lru_cache(2**13)(partial(captioners.prompt_ids, processor)),
        )
        self.prompt = Prompt(cfg.prompt, processor.tokenizer)
        self._regions_an_image = self._prompt_ids(cfg.prompt, 1).count(self._image_token)

        language_model = self.__dict__["language_model"] = model.get_decoder().eval()
        transformers.AttentionInterface.register(shared_prefix.NAME, shared_prefix.attention)
        language_model.set_attn_implementation(shared_prefix.NAME)
        for layer in language_model.modules():
            if type(layer) is nn.Linear and not layer.weight.requires_grad:
                # The same maths, through `devices.linear`.
                layer.__class__ = Linear
                layer.weight.data = _laid_out(layer.weight.data)

    def _apply(self, function: Any, recurse: bool = True) -> Any:
        """Moving this module to a device moves the frozen weights too."""
        self.language_model._apply(function)
        return super()._apply(function, recurse)

    def weights_held_still(self) -> AbstractContextManager[None]:
        """In float32 they were laid out once and for all, which spares a copy of the model."""
        weight = self.output.weight
        return nullcontext() if weight.dtype == torch.float32 else devices.weights_held_still(weight)

    def forget_adapter(self) -> None:
        """Become the untuned model."""
        self.adapter.load_state_dict(without_effect(self.adapter.state_dict()))

    def context(self, encoded: dict[str, Any]) -> Tensors:
        """Run the prompt but for its last token, which is each text's first input."""
        regions, device = encoded["regions"], encoded["regions"].device
        counts = encoded["present"].sum(dim=1).tolist()
        texts = [self.prompt(one.fields) for one in encoded["examples"]] or [self.prompt.text] * len(counts)
        prompts = [
            torch.tensor(self._prompt_ids(text, count // self._regions_an_image))
            for text, count in zip(texts, counts, strict=True)
        ]
        ids = pad_sequence([prompt[:-1] for prompt in prompts], batch_first=True, padding_value=-1).to(device)
        self._check_window(ids.size(1))
        embedded = self.language_model.get_input_embeddings()(ids.clamp(min=0))
        embedded = embedded.masked_scatter(
            (ids == self._image_token).unsqueeze(2), regions[encoded["present"]].to(embedded.dtype)
        )
        lengths = [len(prompt) - 1 for prompt in prompts]
        memory = self._read_prefix(embedded) if len({*lengths}) == 1 else self._read_each(embedded, lengths)
        first = torch.stack([prompt[-1] for prompt in prompts]).to(device)
        return memory | {"present": ids >= 0, "first": first}

    def _read_prefix(self, embedded: Tensor) -> Tensors:
        """Each layer's keys and values (examples, heads, length, head width)."""
        prefix = shared_prefix.PrefixPass()
        self.language_model(inputs_embeds=embedded, use_cache=False, osct=prefix)
        return prefix.memory

    def _read_each(self, embedded: Tensor, lengths: list[int]) -> Tensors:
        """Padding one example's prefix to another's length would cost whole passes of the model."""
        memories = [self._read_prefix(embedded[row, None, :length]) for row, length in enumerate(lengths)]
        return {
            name: torch.cat(
                [functional.pad(one[name], (0, 0, 0, max(lengths) - one[name].size(2))) for one in memories]
            )
            for name in memories[0]
        }

    def teacher_forced(self, previous: Tensor, context: Tensors, packing: Packing) -> Tensor:
        return self._run(previous, shared_prefix.TextPass(context, packing))

    def start(self, context: Tensors, samples: int) -> Tensors:
        images, heads, _, width = context["keys0"].shape
        shape = (images, samples, 2 * heads, 0, width)
        return {
            f"cache{depth}": context["keys0"].new_empty(shape)
            for depth in range(len(self.language_model.layers))
        }

    def step(
        self, previous: Tensor, position: int, context: Tensors, state: Tensors, packing: Packing
    ) -> Tensor:
        return self._run(previous, shared_prefix.TextPass(context, packing, state, position))

    def _run(self, previous: Tensor, text: shared_prefix.TextPass) -> Tensor:
        context, pack = text.context, text.packing.pack
        ids = torch.where(
            previous == END, context["first"].view(-1, 1, 1), (previous - FIRST_ID).clamp(min=0)
        )
        steps = text.position + torch.arange(previous.size(2), device=previous.device)
        positions = (context["present"].sum(dim=1).view(-1, 1, 1) + steps).expand_as(previous)
        output = self.language_model(
            input_ids=pack(ids)[None], position_ids=pack(positions)[None], use_cache=False, osct=text
        )
        return output.last_hidden_state[0]

    def _check_window(self, prefix_length: int) -> None:
        settings = self.language_model.config
        window = getattr(settings, "sliding_window", None) or settings.max_position_embeddings
        require(
            prefix_length + self.max_length <= window,
            f"An example's images, prompt and text take {prefix_length + self.max_length:,} tokens, "
            f"and the model reads {window:,}. Give it fewer images, or lower --max-length.",
        )


@register_model("pretrained", dataclass=PretrainedConfig)
class PretrainedCaptioner(Captioner):
    @classmethod
    def build_model(cls, cfg: PretrainedConfig, task: Any) -> "PretrainedCaptioner":
        extractor = task.extractor
        require(
            bool(extractor.get("captioner")),
            "--arch pretrained needs DATA from `osct prepare --extractor` with a pretrained captioner.",
        )
        require(cfg.lora_rank > 0, "--lora-rank must be at least 1.")
        decoder = PretrainedDecoder(
            cfg, extractor, task.frozen_dtype, task.target_dictionary, task.max_length
        )
        return cls(RegionsAsTheyAre(), decoder)
