"""How long a file's greedy replies to chat prompts stay the same as the source's.

Up to its first other token, a file that generates reads what the source read. So one pass over the
source's reply finds that token, and only the source has to generate.
"""

from statistics import fmean, stdev

from benchmarks import engine_scores, texts
from benchmarks.workspace import digest, heading, in_child, key_of, progress, row
from ggufkit.format.reader import read_model
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

TOKENS = 32
_BATCH = 32


def cut_prompts(space, count):
    model = read_model(space.f16)
    tokenizer, prompts = Tokenizer(model.metadata), []
    for chat in texts.samples(space, "prompts"):
        text = texts.rendered(model.metadata, chat, add_generation_prompt=True)
        ids, start = tokenizer.encode(text, add_special=False, parse_special=True), tokenizer.prefix_ids()
        ids = ids if ids[: len(start)] == start else start + ids  # a template may have written it
        if model.purpose == "decoder":
            prompts.append(ids)
        elif len(ids) >= TOKENS:  # the engine gives a decoder no more tokens than its encoder
            prompts.append(ids + tokenizer.suffix_ids())
    return prompts[:count]


def source_replies(checkpoint, prompts, threads):
    """From transformers in float32. A reply that ends early includes the token that ends it."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    has_encoder = transformers.AutoConfig.from_pretrained(checkpoint).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model, replies = kind.from_pretrained(checkpoint, dtype=torch.float32), []
    own = model.generation_config
    ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    # The checkpoint's own settings may sample, or penalise repetition.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=TOKENS,
        eos_token_id=own.eos_token_id,
        decoder_start_token_id=own.decoder_start_token_id,
        pad_token_id=0,
    )
    for start in range(0, len(prompts), _BATCH):
        batch = [torch.tensor(ids) for ids in prompts[start : start + _BATCH]]
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1, padding_side="left")
        output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long())
        for reply in output[:, 1 if has_encoder else ids.shape[1] :].tolist():
            replies.append(reply[: next((n for n, token in enumerate(reply, 1) if token in ends), TOKENS)])
    return replies


def common_prefix(reply, found):
    return next((n for n, (a, b) in enumerate(zip(reply, found, strict=True)) if a != b), len(reply))


def report(scorer, entries, count):
    space = scorer.space
    prompts = in_child(cut_prompts, space, count)

    def generate():
        progress(f"Generating the source's replies to {len(prompts)} prompts")
        return in_child(source_replies, space.checkpoint, prompts, space.threads)

    replies = space.kept(f"replies-{digest(space.f16)}-{key_of(prompts)}", generate)
    pairs = {"": [*zip(prompts, replies, strict=True)]}

    def cells(file):
        def compute(group):
            return in_child(engine_scores.top_tokens, file, group, space.threads)

        found = scorer.each_chunk("greedy", file, pairs, compute, at_once=128)[""]
        prefixes = [*map(common_prefix, replies, found)]
        error = f" ± {stdev(prefixes) / len(prefixes) ** 0.5:.1f}" if len(prefixes) > 1 else ""
        tokens = [a == b for pair in zip(replies, found, strict=True) for a, b in zip(*pair, strict=True)]
        same = fmean(reply == own for reply, own in zip(replies, found, strict=True))
        return f"{same:.0%}", f"{fmean(prefixes):.1f}{error}", f"{fmean(tokens):.1%}"

    heading("Size", "File", f"Same reply, of {len(prompts)}", "Common prefix, in tokens", "Same top token")
    row("", "F16", *cells(space.f16))
    for entry in entries:
        row(entry.preset, entry.title, *cells(entry.file.path))
