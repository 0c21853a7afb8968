import pytest

from heedful.model.errors import InputError
from heedful.model.translation.document import Document
from heedful.model.translation.languages import choose_pair, detect, name_of, shortest_code

BOTH = [("en", "fr"), ("fr", "en")]
T5 = [("en", "de"), ("en", "fr")]


@pytest.mark.parametrize(
    ("text", "language"),
    [("Hello", "en"), ("Merci", "fr"), ("Où est la gare ?", "fr"), ("Wo ist der Bahnhof?", "de"), ("123", "en")],
)
def test_detection_favours_the_expected_languages_but_knows_others(text, language):
    found = detect(text, ["en", "fr"])
    assert found.language == language
    assert 0 <= found.confidence <= 100


def test_confidence_grows_with_evidence():
    assert detect("ok", ["en", "fr"]).confidence < 50 < 95 < detect("Where is the station, please?", ["en"]).confidence


def test_detection_reads_prose_and_not_markup():
    page = (
        "<style>the body of the text with all of this</style><a href='the/home/page'>Il fait beau</a> www.the-end.com"
    )
    assert Document(page, "html").prose() == "Il fait beau"


@pytest.mark.parametrize(
    ("pairs", "source", "target", "text", "expected"),
    [
        (BOTH[:1], None, None, "Il fait beau.", ("en", "fr")),
        (BOTH, None, None, "Il fait beau.", ("fr", "en")),
        (BOTH, "AUTO", "fr", "Il fait beau.", ("fr", "fr")),
        (BOTH, "auto", "en", "123", ("fr", "en")),
        (BOTH, "EN_us", "fr-CA", "", ("en", "fr")),
        (T5, None, "de", "", ("en", "de")),
        ([("en", "pt"), ("en", "pt-BR")], "en", "pt-br", "", ("en", "pt-BR")),
    ],
)
def test_the_pair_is_chosen(pairs, source, target, text, expected):
    assert choose_pair(pairs, source, target, lambda: text)[0] == expected


@pytest.mark.parametrize(
    ("pairs", "source", "target", "message"),
    [
        (T5, None, None, "target: choose one of de, fr"),
        (T5, "de", "fr", "German cannot be translated into French; the pairs are en-de, en-fr"),
        (BOTH, "xx", "fr", "source: 'xx' is not supported"),
        (BOTH, "auto", "fr", "seems to be Spanish"),
    ],
)
def test_an_impossible_pair_is_explained(pairs, source, target, message):
    with pytest.raises(InputError, match=message):
        choose_pair(pairs, source, target, lambda: "¿Dónde está la estación de tren?")


def test_codes_and_names():
    assert [shortest_code(code) for code in ("fra", "pt_BR", "ROMANCE", "yue")] == ["fr", "pt-BR", "ROMANCE", "yue"]
    assert [name_of(code) for code in ("fr", "pt-BR", "ROMANCE")] == ["French", "Portuguese (BR)", "ROMANCE"]
