import gzip
import io
import zipfile

import pytest

from heedful.model.errors import InputError
from heedful.training.translation import corpus
from heedful.training.translation.corpus import Corpus

EN_FR = ("en", "fr")
PAIRS = [
    ('He said "no", and then he left the house.', "Il a dit « non », puis il a quitté la maison."),
    ("Where is the nearest\u2028station?", "Où est la gare la plus proche\u202f?"),
]
TABLE = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


def write(path, text):
    content = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def side(pairs, index):
    return "".join(pair[index] + "\n" for pair in pairs)


@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.tsv.gz"])
@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\t\n\n\t\n"),
        TABLE.replace("\n", "\tTatoeba #1\n"),
        TABLE.rstrip() + "\tCC-BY 2.0 (France) Attribution: tatoeba.org #2",
        "English\tFrench\n" + TABLE,
        TABLE.replace(PAIRS[0][0], '"He said ""no"", and then he left the house."'),
        "".join(f"{target}\t{source}\n" for source, target in PAIRS),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, text):
    assert Corpus(EN_FR, [write(tmp_path / name, text)]).read("test") == PAIRS


@pytest.mark.parametrize("headings", ["French\tEnglish", "FR\tEN", "target\tsource"])
def test_headings_say_which_column_is_the_source(tmp_path, headings):
    """Even where the text is too short to tell its languages."""
    assert Corpus(EN_FR, [write(tmp_path / "pairs.tsv", f"{headings}\nVa.\tGo.\n")]).read("test") == [("Go.", "Va.")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "\nNo tab here.\n", "pairs.tsv, line 4"),
        (TABLE + "\tRien avant.\n", "pairs.tsv, line 3"),
        (TABLE + "A stray\ttab.\tUne tabulation.\n", "pairs.tsv, line 3"),
        ("1\tGo.\t2\tVa !\n", "pairs.tsv, line 1"),
        ("1\tGo.\tVa !\n", "first column holds numbers"),
        (b"Go.\tVa !\nSummer\t\xe9t\xe9\n", "line 2: not UTF-8"),
        ("\n", "no sentence pairs"),
    ],
)
def test_a_malformed_table_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        Corpus(EN_FR, [write(tmp_path / "pairs.tsv", text)]).read("train")


@pytest.mark.parametrize("name", ["pairs.tsv.gz", "fra-eng.zip"])
def test_a_truncated_archive_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(TABLE.encode())[:30])
    with pytest.raises(InputError, match=f"{name} is not a whole"):
        Corpus(EN_FR, [tmp_path / name]).read("train")


def test_aligned_files_may_hold_tabs_and_shared_blank_lines(tmp_path):
    files = write(tmp_path / "a", "One\ttwo.\n\nGo.\n\n"), write(tmp_path / "b.gz", "Un deux.\n\nVa !")
    assert Corpus(EN_FR, files).read("train") == [("One\ttwo.", "Un deux."), ("Go.", "Va !")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("Un.\nDeux.\n", "a has 3 lines and .*b has 2"),
        ("Un.\n\nTrois.", "b, line 2: it is blank"),
        ("", "b holds no sentences"),
    ],
)
def test_misaligned_files_are_named(tmp_path, second, message):
    with pytest.raises(InputError, match=message):
        Corpus(EN_FR, [write(tmp_path / "a", "One.\nTwo.\nThree.\n"), write(tmp_path / "b", second)]).read("train")


def test_a_folder_holds_the_splits(tmp_path):
    write(tmp_path / "train.tsv.gz", TABLE)
    write(tmp_path / "val.en", "Go.\n")
    write(tmp_path / "val.fr.gz", "Va !\n")
    assert Corpus(EN_FR, [tmp_path]).for_training() == (PAIRS, [("Go.", "Va !")])
    with pytest.raises(InputError, match=r"neither test\.tsv nor test\.en and test\.fr"):
        Corpus(EN_FR, [tmp_path]).read("test")


MANY = [(f"I have {n} cats.", f"{verb} {n} chats.") for n in range(400) for verb in ("J'ai", "Je possède")]


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_held_out_sentence_takes_all_its_translations(tmp_path, as_folder):
    path = write(tmp_path / "train.tsv", "\n".join(map("\t".join, MANY)))
    train, valid = Corpus(EN_FR, [tmp_path if as_folder else path]).for_training()
    assert sorted(train + valid) == sorted(MANY)
    assert len(valid) == 42
    assert not dict(train).keys() & dict(valid).keys()


@pytest.fixture
def remote(monkeypatch, tmp_path):
    """The files that can be downloaded, by address."""
    files = {}
    monkeypatch.setattr(corpus, "download", lambda url, name: write(tmp_path / name.split("/")[1], files[url]))
    return files


def test_tatoeba_is_split_alike_in_both_directions(remote):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("_about.txt", "The licence")
        archive.writestr("fra.txt", "".join(f"{source}\t{target}\tCC-BY 2.0\n" for source, target in MANY))
    remote["https://www.manythings.org/anki/fra-eng.zip"] = content.getvalue()
    splits = [Corpus(EN_FR, standard="tatoeba").read(split) for split in ("train", "valid", "test")]
    assert sorted(pair for split in splits for pair in split) == sorted(MANY)
    assert sum(len(dict(split)) for split in splits) == 400
    assert Corpus(("fr", "en"), standard="tatoeba").read("test") == [pair[::-1] for pair in splits[2]]


def test_multi30k_is_fetched_by_language(remote):
    remote |= {f"{corpus.MULTI30K}test_2016_flickr.{code}.gz": side(PAIRS, index) for index, code in enumerate(EN_FR)}
    assert Corpus(EN_FR, standard="multi30k").read("test") == PAIRS


@pytest.mark.parametrize("standard", ["tatoeba", "multi30k"])
def test_a_standard_set_refuses_languages_that_it_lacks(remote, standard):
    with pytest.raises(InputError, match="not es with fr"):
        Corpus(("es", "fr"), standard=standard).read("train")


@pytest.mark.shared
def test_the_real_sets_are_read_whole(shared_data):
    assert list(map(len, Corpus(("en", "de"), [shared_data / "multi30k"]).for_training())) == [29_000, 1014]
    assert list(map(len, Corpus(("fr", "en"), [shared_data / "tatoeba"]).for_training())) == [137_039, 1500]
