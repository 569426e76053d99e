"""A source checkpoint as transformers runs it. Code that ships with a checkpoint is never run."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from ggufkit.engine.batch import Chunks
from ggufkit.engine.graph import encoder_length
from ggufkit.engine.network import Network
from ggufkit.families import family_of_config, is_renamed
from ggufkit.families.config.rope import has_one_rope, widest_rope
from ggufkit.families.config.windows import FULL, SLIDING
from ggufkit.families.nomic_bert import OWN_FIELDS
from ggufkit.format.model import Model
from ggufkit.runtime.checks import NotRunError
from ggufkit.runtime.errors import listing
from ggufkit.runtime.units import human_size
from ggufkit.sources.config import Config
from ggufkit.verify.rounding import BLOCK, EXACT_BITS, equivalent_bits, exact_types, round_to_nearest

_FLOAT32_WEIGHTS = 2_500_000_000  # a larger source runs in 16 bits
_NOT_TEXT = re.compile(r"vision|visual|audio|projector|image_newline|pooler")
_ROUTER = re.compile(r"router|[._]gate\.weight$")


@contextmanager
def quiet_transformers(threads: int | None = None) -> Iterator[None]:
    disabled, threads_before = logging.root.manager.disable, torch.get_num_threads()
    logging.disable()
    # Building a model draws random weights, which would move the caller's generator.
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        from transformers.utils import logging as bars

        had_bars = bars.is_progress_bar_enabled()
        bars.disable_progress_bar()  # type: ignore[no-untyped-call]
        torch.set_num_threads(threads or threads_before)
        try:
            yield
        finally:
            torch.set_num_threads(threads_before)
            logging.disable(disabled)
            if had_bars:
                bars.enable_progress_bar()  # type: ignore[no-untyped-call]


@contextmanager
def in_transformers(action: str) -> Iterator[None]:
    """What stops transformers says nothing about the file."""
    try:
        yield
    except NotRunError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise NotRunError(f"transformers cannot {action}: {cause}") from error


def with_adapter(module: Any, adapter: Path) -> Any:
    from peft import PeftModel

    # PEFT only warns when an adapter was trained on another class of model, and then applies nothing.
    warnings.filterwarnings("error", ".*missing adapter keys")
    # Left unmerged: merging into a tied embedding would change the head too, which training did not.
    return PeftModel.from_pretrained(module, adapter, torch_device="cpu").get_base_model()


class SourceModel:
    def __init__(
        self,
        network: Network,
        base: Path,
        adapter: Path | None,
        scores_tokens: bool = False,
        stated: Config | None = None,
    ) -> None:
        """`scores_tokens` is for a reranker that is a language model. `stated` is the config, as read."""
        import transformers

        self._purpose, self._scores_tokens = network.model.purpose, scores_tokens
        with in_transformers(f"load {base}"):
            stock = _stock_config(stated) if stated else None
            config = stock or transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
            if config.model_type == "nomic_bert":
                _take_own_fields(config)
            self.has_remote_code = bool(getattr(config, "auto_map", None))
            self._exact = exact_types(config)
            self.window: int | None = getattr(config.get_text_config(), "sliding_window", None)
            rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
            self.rope_base: float | None = (rope.get("full_attention") or rope).get("rope_theta")
            self.dtype = _compute_dtype(network.model, config.dtype)
            self._module, report = self._auto_class(config).from_pretrained(
                base,
                **({"config": config} if stock or config.model_type == "nomic_bert" else {}),
                dtype=self.dtype,
                attn_implementation="eager",  # the others leave out softcapping and attention sinks
                trust_remote_code=False,
                output_loading_info=True,
            )
        self.stand_in = None  # the stock class that runs in place of the checkpoint's own
        if stated and is_renamed(stated):
            has_class = all(hasattr(transformers, name) for name in stated.texts("architectures"))
            self.stand_in = None if has_class and not stock else type(self._module).__name__
        if missing := sorted(name for name in report["missing_keys"] if not _NOT_TEXT.search(name)):
            raise NotRunError(f"transformers does not find these weights in {base}: {listing(missing)}")
        if adapter:
            with in_transformers(f"load {adapter} with PEFT"):
                if (rows := network.hparams.vocab_size) != self.vocab_size:
                    self._module.resize_token_embeddings(rows, mean_resizing=False)
                self._module = with_adapter(self._module, adapter)

    def _auto_class(self, config: Any) -> Any:
        import transformers

        if self._purpose == "embedding":
            whole = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            return transformers.AutoModelForTextEncoding if whole else transformers.AutoModel
        if self._purpose == "reranker" and not self._scores_tokens:
            return transformers.AutoModelForSequenceClassification
        if self._purpose == "encoder-decoder":
            return transformers.AutoModelForSeq2SeqLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    @property
    def vocab_size(self) -> int:
        return len(self._module.get_input_embeddings().weight)

    def outputs(self, chunks: Chunks) -> list[np.ndarray]:
        """Logits, or an embedding model's hidden state for each token."""
        with in_transformers("run the source"):
            outputs = [self._run(torch.tensor([chunk]))[0].float().numpy() for chunk in chunks]
        if not all(np.isfinite(output).all() for output in outputs):
            raise NotRunError(f"the source's own outputs are NaN or infinite in {self.dtype}")
        return outputs

    def _run(self, ids: torch.Tensor) -> Any:
        if self._purpose == "embedding":
            return self._module(input_ids=ids).last_hidden_state
        if self._purpose == "decoder":
            return self._module(input_ids=ids).logits
        if self._purpose == "reranker":
            logits = self._module(input_ids=ids).logits
            return logits[:, -1] if self._scores_tokens else logits
        cut = encoder_length(ids.shape[1])
        return self._module(input_ids=ids[:, :cut], decoder_input_ids=ids[:, cut:]).logits

    def round_like(self, network: Network) -> bool:
        """Round the matrices as coarsely as the file stores them. False if it stores them all exactly."""
        module, tensors = self._module, network.model.tensors
        # Position and token type tables are never quantized. A tied head takes the embedding's bits.
        bits = {id(m.weight): EXACT_BITS for m in module.modules() if isinstance(m, torch.nn.Embedding)}
        ends = {"output": module.get_output_embeddings(), "token_embd": module.get_input_embeddings()}
        for name, end in ends.items():
            if end is not None:
                stored = tensors.get(f"{name}.weight", tensors["token_embd.weight"])
                bits[id(end.weight)] = equivalent_bits([stored], self._exact)
        layer_bits, rounded = equivalent_bits(list(network.layer_matrices.values()), self._exact), False
        for name, weight in module.named_parameters():
            is_matrix = weight.ndim > 1 and weight.numel() % BLOCK == 0 and not name.endswith("bias")
            bpw = bits.get(id(weight), layer_bits)
            if is_matrix and not _ROUTER.search(name) and bpw < EXACT_BITS:
                round_to_nearest(weight, bpw)
                rounded = True
        return rounded


def _stock_config(stated: Config) -> Any:
    """For a config that transformers lacks, refuses or misreads, one of the same model. Else None."""
    import transformers

    model_type = stated.text("model_type", "")
    if model_type == "llama" and _has_uneven_heads(llama := family_of_config(stated)[1]):
        stated = llama.with_defaults({"num_key_value_heads": None}).with_fields(sliding_window=None)
        return transformers.MistralConfig(**deepcopy(_without_type(stated)))
    if model_type == "olmo3" and has_one_rope(stated):
        rope = stated.section("rope_parameters")
        local = {
            "rope_type": "default",
            "rope_theta": widest_rope(family_of_config(stated)[1]).real("rope_theta"),
        }
        stated = stated.with_fields(rope_parameters={FULL: rope.fields, SLIDING: local})
    elif model_type in transformers.CONFIG_MAPPING:
        return None
    fields = _without_type(stated)
    return transformers.AutoConfig.for_model(family_of_config(stated)[0].model_type, **deepcopy(fields))


def _without_type(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.fields.items() if key != "model_type"}


def _has_uneven_heads(llama: Config) -> bool:
    """As in Kanana's 2.1B models. transformers 5 allows that in a Mistral, which has no biases."""
    has_biases = llama.flag("attention_bias", False) or llama.flag("mlp_bias", False)
    return llama.count("hidden_size") % llama.count("num_attention_heads") != 0 and not has_biases


def _take_own_fields(config: Any) -> None:
    """transformers' class does not read the fields that nomic-bert's own code does."""
    for stock, own in OWN_FIELDS.items():
        if (value := getattr(config, own, None)) is not None:
            (config.rope_parameters if stock == "rope_theta" else vars(config))[stock] = value
    config.head_dim = config.hidden_size // config.num_attention_heads


def _compute_dtype(model: Model, stored: torch.dtype | None) -> torch.dtype:
    weights = sum(tensor.weight_count for tensor in model.tensors.values())
    if 2 * weights > (memory := psutil.virtual_memory().total):
        raise NotRunError(
            f"transformers needs {human_size(2 * weights)} for the source, "
            f"and this machine has {human_size(memory)}"
        )
    if weights <= _FLOAT32_WEIGHTS and 4 * weights < memory / 2:
        return torch.float32
    return torch.float16 if stored == torch.float16 else torch.bfloat16
