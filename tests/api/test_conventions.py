"""What a caller in Python can expect of every function."""

import inspect
import pickle
import warnings
from pathlib import Path

import pytest

import ggufkit
from fixtures.readers import bytes_of
from fixtures.released import MODEL
from ggufkit.pipeline.quantize_spec import Quantization
from ggufkit.pipeline.specs import Compute, Destination, Source


def test_warnings_go_through_warnings_unless_there_is_a_callback(tiny_gguf, tmp_path):
    options, events = {"tensor_types": ["attn_q=q8_0", "absent=q8_0"], "dry_run": True}, []
    for call, types in ((ggufkit.quantize_model, "Q4_0"), (ggufkit.quantize_many, ["Q4_0", "Q5_0"])):
        with pytest.warns(ggufkit.GgufkitWarning, match="absent") as caught:
            call(tiny_gguf, types, tmp_path, **options)
        assert [warning.filename for warning in caught] == [__file__]
        with warnings.catch_warnings(action="error"):
            call(tiny_gguf, types, tmp_path, on_event=events.append, **options)
    assert sum("absent" in event.text for event in events if isinstance(event, ggufkit.Note)) == 2


@pytest.mark.parametrize("types", [["Q4_0", "Q8_0"], "Q4_0,Q8_0"])
def test_a_list_of_types_is_sent_to_the_function_that_takes_one(tiny_gguf, types):
    with pytest.raises(ggufkit.GgufkitError, match="quantize_many") as caught:
        ggufkit.quantize_model(tiny_gguf, types)
    assert caught.value.usage


@pytest.mark.parametrize("keyword", ["save_plan", "vocab_only", "split_max_tensors", "max_memroy"])
def test_quantize_many_refuses_keywords_that_are_not_its_own(tiny_gguf, keyword):
    with pytest.raises(TypeError, match=keyword):
        ggufkit.quantize_many(tiny_gguf, ["Q8_0"], dry_run=True, **{keyword: 1})


def test_every_option_of_quantize_model_has_its_name_and_default_in_a_spec():
    """`quantize_many` finds each option's spec by its name, and would ignore one that has none."""
    specs = Source, Compute.of, Destination.of, Quantization
    in_specs = {(p.name, p.default) for spec in specs for p in inspect.signature(spec).parameters.values()}
    options = inspect.signature(ggufkit.quantize_model).parameters.values()
    left = {p.name for p in options if p.kind is p.KEYWORD_ONLY and (p.name, p.default) not in in_specs}
    assert left == {"dry_run", "on_event"}


@pytest.mark.slow
def test_calibrate_takes_the_data_itself(tiny_gguf, tmp_path):
    chats = [[{"role": "user", "content": f"What is {n} squared?"}] for n in range(20)]
    made = [
        ggufkit.quantize_model(
            tiny_gguf, "Q4_0", tmp_path / name, calibrate=data, on_event=lambda event: None
        )
        for name, data in (("a.gguf", iter(chats)), ("b.gguf", ggufkit.Calibration(strings=chats)))
    ]
    assert bytes_of(made[0].path) == bytes_of(made[1].path)


def test_a_function_can_be_sent_to_a_process_pool():
    assert pickle.loads(pickle.dumps(ggufkit.quantize_model)) is ggufkit.quantize_model


@pytest.mark.slow
def test_errors_advise_keywords_in_python_and_options_on_the_command_line(gguf, tiny_gguf):
    Path("a--force.gguf").touch()
    with pytest.raises(ggufkit.GgufkitError) as caught:
        ggufkit.convert_model(tiny_gguf, "a--force.gguf")
    assert caught.value.message == "a--force.gguf already exists."
    assert caught.value.hint == "Pass `force=True` to replace it, or `output=` for another name."
    assert gguf("convert", tiny_gguf, "-o", "a--force.gguf", status=1).failed_with(
        "Pass --force to replace it, or -o"
    )
    with pytest.raises(ggufkit.GgufkitError, match="Add `calibrate=True`, or `imatrix=`"):
        ggufkit.quantize_many(tiny_gguf, ["IQ2_XS"])


@pytest.mark.parametrize(
    ("option", "keyword"),
    [
        ("-f", "calibrate=Calibration(files=...)"),
        ("-c", "calibrate=Calibration(chunk_size=...)"),
        ("--from-chunk", "calibrate=Calibration(from_chunk=...)"),
        ("--parse-special", "calibrate=Calibration(parse_special=True)"),
        ("--pre", "vocabulary=VocabOptions(pre=...)"),
        ("--allow-tokenizer-mismatch", "vocabulary=VocabOptions(allow_mismatch=True)"),
        ("--family qwen3_moe", 'config=ConfigOptions(family="qwen3_moe")'),
        ("--ignore-custom-code", "config=ConfigOptions(ignore_custom_code=True)"),
    ],
)
def test_errors_advise_the_class_that_holds_an_option(option, keyword):
    def fail(event):
        raise ggufkit.GgufkitError(f"Pass {option}.")

    with pytest.raises(ggufkit.GgufkitError) as caught:
        ggufkit.quantize_model(MODEL, "Q4_0", keep_split=True, dry_run=True, on_event=fail)
    assert caught.value.message == f"Pass `{keyword}`."
