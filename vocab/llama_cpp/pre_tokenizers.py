"""The pre-tokenizers that llama.cpp build 9222 knows by name (`tokenizer.ggml.pre`), and finding one."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    """Patterns that split text into words, one after another. Conversion writes the first of `names`.

    `patterns` are llama.cpp's. Where they only approximate the tokenizers that they are meant for, `original`
    holds the patterns of those, and `differs_on` matches the characters that llama.cpp gets wrong.
    """

    names: str
    patterns: tuple[str, ...]
    original: tuple[str, ...] = ()
    original_on_bytes: tuple[str, ...] = ()  # applied after the ByteLevel step
    differs_on: str = ""
    ignore_merges: bool = False
    adds_bos: bool = False
    byte_level: bool = True

    @property
    def name(self) -> str:
        return self.names.split()[0]

    def build(self) -> pre_tokenizers.PreTokenizer:
        if self.byte_level:
            return byte_level_sequence(self.patterns)
        return pre_tokenizers.Sequence(_splits(self.patterns))

    def build_original(self) -> pre_tokenizers.PreTokenizer:
        return byte_level_sequence(self.original or self.patterns, self.original_on_bytes)


def byte_level_sequence(
    before: tuple[str, ...] = (), after: tuple[str, ...] = ()
) -> pre_tokenizers.PreTokenizer:
    """The ByteLevel step, with splits by these patterns before and after it."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*_splits(before), to_bytes, *_splits(after)])


def _splits(patterns: tuple[str, ...]) -> list[pre_tokenizers.PreTokenizer]:
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_OTHER = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _TRIPLE = r"\p{N}", r"\p{N}{1,3}", "[0-9][0-9][0-9]"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_OTHER}|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_FALCON = r"[\p{P}$+<=>^~|`]+"
_KANA_AND_HAN = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_SCRIPTS = "\u0800-\u9fa5\uac00-\ud7ff"
_YOUTU_SCRIPTS = f"[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|{_KANA_AND_HAN}"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4"
    "\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107"
    "\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17"
    "\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DOUBLING_SPACES = "|".join(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1))

# llama.cpp's patterns know the case of ASCII letters only.
_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASES = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_NO_CASES = r"[\p{L}\p{M}]", r"[\p{L}\p{M}]"
_MARKS_AND_CASED = r"[\p{M}\p{Lu}\p{Lt}\p{Ll}&&[^A-Za-z]]"
_CASED = r"[\p{Lu}\p{Lt}]"
_KIMI_UPPER, _KIMI_LOWER = (f"[{letters}{{}}]" for letters in _CASES)
_HAN = (
    r"\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}"
    r"\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
)
# In its patterns, a range of characters never matches a space outside ASCII.
_BUT_SPACES, _WIDE_SPACES = r"&&[^\s]", r"[\s&&[^\x00-\x7f]]"


def _llama3(
    digits: str, word: str = r"\p{L}+", other: str = _OTHER + r"[\r\n]*", spaces: str = _SPACES
) -> str:
    return f"{_CONTRACTION}|{_LEAD}{word}|{digits}|{other}|{spaces}"


def _o200k(cases: tuple[str, str], digits: str, contraction: str = _CONTRACTION + "?") -> str:
    upper, lower = cases
    words = f"{_LEAD}{upper}*{lower}+{contraction}|{_LEAD}{upper}+{lower}*{contraction}"
    return rf"{words}|{digits}|{_OTHER}[\r\n/]*|{_SPACES}"


def _kimi(han: str, *words: str) -> str:
    """Han characters form words of their own. In `words`, {} is where a class leaves them out."""
    spelt = (_LEAD + word.replace("{}", f"&&[^{han}]") + f"{_CONTRACTION}?" for word in words)
    return "|".join((f"[{han}]+", *spelt, _DIGITS, _OTHER + r"[\r\n]*", _SPACES))


def _deepseek3(symbol: str) -> tuple[str, ...]:
    words = rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}{symbol}]?[\p{{L}}\p{{M}}]+"
    return _DIGITS, _KANA_AND_HAN, rf"{words}| ?[\p{{P}}{symbol}]+[\r\n]*|{_SPACES}"


def _deepseek_llm(spaces: str, digits: str) -> tuple[str, ...]:
    letters, marks = rf"\s?[{_DEEPSEEK_LETTERS}]+", rf"\s?[!-/:-~！-／：-～‘-‟\u3000-。{spaces}]+"
    return r"[\r\n]", letters, marks, r"\s+$", f"[{_DEEPSEEK_SCRIPTS}{spaces}]+", digits


def _deepseek_coder(spaces: str) -> tuple[str, ...]:
    return r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"[{_DEEPSEEK_SCRIPTS}{spaces}]+", _DIGIT


# Of two that split alike, detection takes the earlier. Older names come first, as more builds load them.
PRE_TOKENIZERS = (
    PreTokenizer(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum modern-bert exaone4 "
        "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        (_GPT2,),
    ),
    PreTokenizer("smollm starcoder refact command-r codeshell exaone minerva-7b", (_DIGIT, _GPT2)),
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano",
        (_llama3(_DIGITS),),
        ignore_merges=True,
        adds_bos=True,
    ),
    PreTokenizer("dbrx smaug-bpe glm4 chatglm-bpe", (_llama3(_DIGITS),)),
    PreTokenizer(
        "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open grok-2 kormo f2llmv2 "
        "bailingmoe bailingmoe2 llada-moe",
        (_llama3(_DIGIT),),
    ),
    PreTokenizer("qwen35", (_llama3(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    PreTokenizer(
        "gpt-4o llama4 kanana2 minimax-m2",
        (_o200k(_ASCII_CASES, _DIGITS),),
        original=(_o200k(_CASES, _DIGITS),),
        differs_on=_MARKS_AND_CASED,
    ),
    PreTokenizer(
        "tekken",
        (_o200k(_ASCII_CASES, _DIGIT, ""),),
        original=(_o200k(_CASES, _DIGIT, ""),),
        differs_on=_MARKS_AND_CASED,
        ignore_merges=True,
        adds_bos=True,
    ),
    PreTokenizer(
        "deepseek-v3 hunyuan-dense joyai-llm",
        _deepseek3(r"[\p{S}&&[^~]]"),
        original=_deepseek3(r"\p{S}"),
        differs_on="~",
    ),
    PreTokenizer(
        "deepseek-llm",
        _deepseek_llm(_BUT_SPACES, r"\p{N}+"),
        original=_deepseek_llm("", _DIGIT),
        differs_on=_WIDE_SPACES,
    ),
    PreTokenizer(
        "deepseek-coder", _deepseek_coder(_BUT_SPACES), original=_deepseek_coder(""), differs_on=_WIDE_SPACES
    ),
    PreTokenizer(
        "falcon",
        (_FALCON, _GPT2, _TRIPLE),
        original=(_FALCON, _GPT2),
        original_on_bytes=(r"\p{N}+", _TRIPLE),
    ),
    PreTokenizer("bloom poro-chat gpt3-finnish", (_BLOOM,)),
    PreTokenizer("viking", (_BLOOM, _DIGIT)),
    PreTokenizer("seed-coder", (_llama3(_DIGIT, other=_OTHER),)),
    PreTokenizer(
        "exaone-moe", (_llama3(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", _OTHER + r"[\r\n/]?"),)
    ),
    PreTokenizer("jais-2", (_llama3(_DIGITS, spaces=rf"\s*[\r\n]+|{_DOUBLING_SPACES}|\s{{1,2}}(?!\S)|\s"),)),
    PreTokenizer(
        "youtu",
        (_YOUTU_SCRIPTS, _o200k(_NO_CASES, _DIGIT)),
        original=(_YOUTU_SCRIPTS, _o200k(_CASES, _DIGIT)),
        differs_on=_CASED,
        ignore_merges=True,
    ),
    PreTokenizer(
        "kimi-k2",
        (_kimi(_HAN, r"[\p{L}{}]+"),),
        original=(_kimi(r"\p{Han}", f"{_KIMI_UPPER}*{_KIMI_LOWER}+", f"{_KIMI_UPPER}+{_KIMI_LOWER}*"),),
        differs_on=rf"[\p{{M}}[\p{{Han}}&&[^{_HAN}]]]|(?<=[\p{{L}}\p{{M}}]){_CASED}",
    ),
    PreTokenizer(
        "tiny_aya",
        (rf"\P{{N}}*+{_DIGITS}(?=(?:\p{{N}}{{3}})*(?!\p{{N}}))|\P{{N}}+", _o200k(_NO_CASES, _DIGITS)),
        original=(r"\d{1,3}(?=(?:\d{3})*\b)", _o200k(_CASES, _DIGITS)),
        differs_on=rf"{_CASED}|{_DIGIT}",
    ),
    PreTokenizer(
        "chameleon",
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        adds_bos=True,
    ),
    PreTokenizer("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _TRIPLE)),
    PreTokenizer("sarvam-moe", (r"\n+",), byte_level=False),
    PreTokenizer("gemma4", (r"\n+",), adds_bos=True, byte_level=False),
)
PRE_TOKENIZER_BY_NAME = {name: pre for pre in PRE_TOKENIZERS for name in pre.names.split()}
# llama.cpp loads these too, but splits their text by code that no pattern here reproduces.
UNSUPPORTED_PRE_TOKENIZERS = ("afmoe", "superbpe")


_FRAGMENTS = (
    *(" ", " ", " ", "  ", "     ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", "\u00a0", "\u3000"),
    *("a", "the", "Word", "camelCase", "HTTP", "é", "É", "ß", "Жук", "λ", "ʰ", "\u0301", "कि", "ไม่", "عرب"),
    *("漢字", "かな", "カナ", "한글", "ㅋ", "1", "23", "456", "7890123", "٣", "²", "Ⅳ", "。", "，", "…", "“"),
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'LL", "€", "😀", "\u200d", "\x01", "...", "//"),
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
)


@cache
def _samples() -> list[str]:
    rng = random.Random(0)
    mixed = ["".join(rng.choices(_FRAGMENTS, k=length)) for length in range(2, 22) for _ in range(20)]
    plain = ["Hello world", "It's 1234567.", "x = f(y);\n\n\tz", "a" * 300, "7" * 300, " " * 300 + "a"]
    return [*plain, *(f"a{fragment}b {fragment * 2} 1" for fragment in _FRAGMENTS), *mixed]


def _words(pre_tokenizer: pre_tokenizers.PreTokenizer, text: str) -> list[str]:
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


def nearest_pre_tokenizer(
    source: pre_tokenizers.PreTokenizer, ignore_merges: bool
) -> tuple[PreTokenizer, str | None]:
    """The nearest of llama.cpp's and, unless it is the same, a text that it splits differently.

    One pattern has many spellings, so pre-tokenizers are compared by how they split random text that is dense
    in the cases where patterns differ. The vocabulary plays no part in this.
    """
    wanted = {text: _words(source, text) for text in _samples()}

    def misses(pre: PreTokenizer) -> Iterator[str]:
        built = pre.build_original()
        return (text for text, words in wanted.items() if _words(built, text) != words)

    candidates = [pre for pre in PRE_TOKENIZERS if pre.byte_level]
    candidates.sort(key=lambda pre: pre.ignore_merges != ignore_merges)
    same = next((pre for pre in candidates if not any(misses(pre))), None)
    nearest = same or min(candidates, key=lambda pre: len(list(misses(pre))))
    return nearest, None if same else next(misses(nearest))
