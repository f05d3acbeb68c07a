import json

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from tokenizers import Tokenizer

from tensorspan import bridge
from tensorspan.bridge import ConversionError, Tokens

TEXTS = ["tea", "", "green tea or black tea", "thé 茶"]
EXPECTED = [[1, 4, 2, 3], [1, 2, 3, 3], [1, 5, 4, 2], [1, 0, 6, 2]]


def make_tokenizer(**settings):
    """It is made from JSON, which all versions of the library read alike."""
    words = ["?", "[CLS]", "[SEP]", "[PAD]", "tea", "green", "茶"]
    parts = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(words)}, "unk_token": "?"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
    }
    return Tokenizer.from_str(json.dumps(parts | settings))


@pytest.fixture
def tokenizer():
    return make_tokenizer()


def test_ids_are_cut_between_the_special_tokens_and_padded_with_the_tokenizers_own_id(tokenizer, tmp_path):
    before = tokenizer.to_str()
    (tmp_path / "tokenizer.json").write_text(before, "utf-8")
    for given in (tokenizer, tmp_path / "tokenizer.json"):
        arrays = bridge.to_numpy(pa.table({"text": TEXTS}), {"ids": Tokens("text", tokenizer=given, length=4)})
        assert arrays["ids"].dtype == np.int32 and arrays["ids"].tolist() == EXPECTED
        assert arrays["ids_lengths"].tolist() == [3, 2, 4, 4]
    assert tokenizer.to_str() == before


def test_a_tokenizers_own_length_gives_way_and_its_side_to_cut_stays():
    tokenizer = make_tokenizer(
        padding={"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 6, "pad_type_id": 0, "pad_token": "茶"},
        truncation={"direction": "Left", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
    )
    arrays = bridge.to_numpy(pa.table({"text": TEXTS[1:3]}), {"text": Tokens(tokenizer=tokenizer, length=4)})
    assert arrays["text"].tolist() == [[1, 2, 6, 6], [1, 0, 4, 2]] and arrays["text_lengths"].tolist() == [2, 4]


def test_executors_tokenize(routed, tokenizer, tmp_path):
    frame = routed.createDataFrame([(text,) for text in TEXTS], "text string")
    spec = {"text": Tokens(tokenizer=tokenizer, length=4)}
    assert bridge.materialize(frame, tmp_path, spec)[[3, 0]]["text"].tolist() == [EXPECTED[3], EXPECTED[0]]
    assert [row for batch in bridge.stream(frame, spec, batch_size=3) for row in batch["text"].tolist()] == EXPECTED
    mapped = bridge.map_batches(frame, lambda batch: batch["text"], spec, returns="ids array<int>")
    assert [row.ids for row in mapped.collect()] == EXPECTED


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array(["tea", None]), "is null at row 1"),
        (pa.array([b"tea", b"\xff"]).view(pa.string()), "is not UTF-8 at row 1"),
        (pa.array([1]), "doesn't hold one string a row"),
        (pa.array([["tea"]]), "doesn't hold one string a row"),
    ],
)
def test_what_is_not_text_is_refused(tokenizer, column, message):
    with pytest.raises(ConversionError, match=message):
        bridge.to_numpy(pa.table({"text": column}), {"text": Tokens(tokenizer=tokenizer, length=4)})


def test_a_wrong_tokenizer_or_length_is_refused(tokenizer):
    for given, length, message in (("bert", 4, "from_pretrained"), (len, 4, "backend_"), (tokenizer, 2, "no room")):
        with pytest.raises(ConversionError, match=message):
            bridge.to_numpy(pa.table({"text": TEXTS}), {"text": Tokens(tokenizer=given, length=length)})


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("model", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_pretrained_tokenizer_gives_the_ids_that_it_gives_alone(spark, model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    tokenizer = Tokenizer.from_pretrained(model)
    texts = [*TEXTS, "Don't split 3.14, naïve café!", "👩‍🔬 \t\n", "word " * 100]
    spec = {"text": Tokens(tokenizer=tokenizer, length=16)}
    ours = bridge.materialize(spark.createDataFrame([(text,) for text in texts], "text string"), tmp_path, spec)[:]
    padding = tokenizers.Padding(length=16, pad_id=1 if "roberta" in model else 0)
    theirs = tokenizer.compile().encode_batch(texts, padding=padding, truncation=tokenizers.Truncation(16))
    assert ours["text"].tolist() == [list(encoding.ids) for encoding in theirs]
    assert ours["text_lengths"].tolist() == [sum(encoding.attention_mask) for encoding in theirs]
