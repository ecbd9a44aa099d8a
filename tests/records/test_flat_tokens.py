"""Flat token files, written by NumPy in the layouts of nanoGPT, llm.c, OLMo and datatrove."""

import itertools

import chats
import numpy as np
import pytest
import support

import batchring

END = 50256
rng = np.random.default_rng(0)
# They fill several blocks.
BODIES = [rng.integers(1, END, length).tolist() for length in rng.integers(1, 2000, 400)]
ENDED = [[*body, END] for body in BODIES]


def flat(documents, dtype):
    return np.array(list(itertools.chain(*documents)), dtype)


def read(data, **settings):
    return support.read_documents(data, **{"tokenizer": None, "seq_len": 2048} | settings)


@pytest.mark.parametrize(("name", "width"), [("train.bin", "uint16"), ("part.npy", "uint32")])
def test_bare_ids_are_cut_after_eos_and_never_have_their_width_guessed(tmp_path, name, width):
    flat(ENDED, width).tofile(tmp_path / name)
    (tmp_path / "part.csv.gz").write_bytes(b"OLMo's offsets")
    assert read(tmp_path, format=width, eos=END) == ENDED
    assert sorted(read(tmp_path, format=width, eos=END, shuffle=True)) == sorted(ENDED)
    with pytest.raises(batchring.DataError, match='set format to "uint16" or "uint32"'):
        read(tmp_path / name, eos=END)
    with pytest.raises(batchring.DataError, match="ids of 32 bits"):
        read(tmp_path, format={"uint16": "uint32", "uint32": "uint16"}[width], eos=END)


@pytest.mark.network
def test_the_end_of_a_document_comes_from_the_tokenizer_or_is_asked_for(tmp_path):
    # These ids start as a gzip file does.
    documents = [[0x8B1F, 8, END], [7, 9]]
    flat(documents, "uint16").tofile(data := tmp_path / "train.bin")
    assert read(data, format="uint16", tokenizer="openai-community/gpt2") == documents
    assert read(data, format="uint16", eos="none") == [documents[0] + documents[1]]
    with pytest.raises(batchring.SettingsError, match="give the tokenizer, or set eos"):
        read(data, format="uint16")


@pytest.mark.parametrize(
    ("header", "width", "first"),
    [([20240520, 1], "uint16", END), ([20240801, 7], "uint32", 128000)],
)
def test_llm_c_states_its_width_and_starts_each_document_with_a_token(
    tmp_path, header, width, first
):
    documents = [[5, 6], *([first, *body] for body in BODIES)]
    ids = flat(documents, width)
    content = np.array([*header, len(ids), *[0] * 253], "int32").tobytes() + ids.tobytes()
    (tmp_path / "fineweb_train_000001.bin").write_bytes(content)
    assert read(tmp_path) == read(tmp_path, eos=first) == documents
    (tmp_path / "fineweb_train_000001.bin").write_bytes(content[:-8])
    with pytest.raises(batchring.DataError, match="cut off"):
        read(tmp_path)


def test_numpys_own_header_states_the_width(tmp_path):
    np.save(tmp_path / "ids.npy", flat(ENDED, "int32"))
    assert read(tmp_path, eos=END) == ENDED
    np.save(tmp_path / "ids.npy", np.zeros((2, 3), "uint16"))
    with pytest.raises(batchring.DataError, match="not one row"):
        read(tmp_path, eos=END)


@pytest.mark.parametrize("width", ["uint16", "uint32"])
def test_datatrove_has_its_lengths_and_its_loss_beside_it(tmp_path, width):
    documents, loss = [[5, END, 6, END], [7, 8, END]], [1, 0, 1, 1, 1, 1, 0]
    flat(documents, width).tofile(tmp_path / "000.ds")
    np.array([4, 7], "uint64").tofile(tmp_path / "000.ds.index")
    np.array(loss, "bool").tofile(tmp_path / "000.ds.loss")
    (tmp_path / "000.ds.metadata").write_text("gpt2|2\n7\n")
    expected = [(documents[0], [False, False, True, True]), (documents[1], [False, True, False])]
    for data in (tmp_path, tmp_path / "000.*"):
        assert chats.read(data, tokenizer=None)[0] == expected
    np.array([4, 8], "uint64").tofile(tmp_path / "000.ds.index")
    with pytest.raises(batchring.DataError, match="not as long as"):
        read(tmp_path)
