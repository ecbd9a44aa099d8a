import pytest
from stream import characters


@pytest.fixture(scope="session")
def character_tokenizer(tmp_path_factory):
    return characters.write_tokenizer(tmp_path_factory.mktemp("characters"))


@pytest.fixture
def character_job(tmp_path, character_tokenizer):
    """As `numbered`, with a token for each character."""

    def make(lengths, **settings):
        documents = characters.write_texts(tmp_path / "data.jsonl", lengths)
        job = {"data": tmp_path / "data.jsonl", "tokenizer": character_tokenizer}
        return job | {"seq_len": 32, "micro_batch_size": 4} | settings, documents

    return make
