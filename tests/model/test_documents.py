"""From a document to sentences and back, with translators that write what a test dictates."""

import html
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heedful.model.errors import InputError
from heedful.model.translation.task import Task
from tests.scripted_translator import Scripted


def read(text, **options):
    """The sentences that the network is given, in the document's order."""
    model = Scripted()
    model.translate(text, **options)
    return sorted(model.read, key=lambda sentence: text.find(sentence[:12]))


def echo(**options):
    return Scripted(lambda sentence: sentence, **options)


def babble(seed):
    """Drops, repeats and shuffles words, and adds its own."""

    def write(sentence):
        rng = random.Random(f"{seed}{sentence}")
        words = [*sentence.split(), "Tom", "Thomas", "37", "<", "&", ",", "l'eau", "\n", "\ufdd1"]
        return " ".join(rng.choices(words, k=rng.randrange(9)))

    return Scripted(write)


@pytest.mark.parametrize(
    "sentences",
    [
        ["The gate is shut.", "Who has the key?", "Ask Mira."],
        ["Mr. Smith met Dr. J. K. Jones at 5 p.m. on Jan. 5.", "He was late."],
        ["It costs $3.50, e.g. for tea.", "So do I.", "No. 5 is mine."],
        ["hello there.", "how are you?", "fine"],
        ["Well...", "maybe not...", "Go!"],
        ["M. Dupont est là !", "Voir p. 5, etc.", "C'est tout...", "Merci."],
        ["She lives in the U.S.", "He doesn't."],
    ],
)
def test_sentences_are_found(sentences):
    assert read(" ".join(sentences)) == sentences


def test_sentences_of_other_languages():
    assert read("门关着。谁有钥匙？") == ["门关着。", "谁有钥匙？"]
    german = Scripted(pairs=[("de", "en")])
    assert german.translate("Er kommt am 3. Mai. Gut.") == "⟨Er kommt am 3. Mai⟩. ⟨Gut⟩."


def test_every_sentence_of_a_long_text_is_translated_in_order_and_repeats_cost_nothing():
    model = Scripted()
    translated = model.translate("The gate is shut. Who has the key? Ask Mira. " * 200)
    assert translated == "⟨The gate is shut⟩. ⟨Who has the key⟩? ⟨Ask Mira⟩. " * 200
    assert len(model.read) == 3


@pytest.mark.parametrize("joint", [" ", ", ", "; ", " and ", "—", ""])
def test_an_overlong_sentence_is_split_and_loses_nothing(joint):
    model, text = echo(), joint.join(f"mot{n}é" for n in range(400)) + "."
    assert model.translate(text).replace("\u00a0", "") == text
    assert 0 < max(map(len, model.read)) <= model.longest_sentence


def test_an_overlong_sentence_is_split_at_a_clause():
    first, second = "we walked and walked " * 3 + "all day", "but nobody " + "really " * 6 + "knew the way."
    assert read(f"{first}, {second}") == [first, second]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dear Sam,\n\n  Your %s is here 🎁\n", "⟨Dear Sam⟩,\n\n  ⟨Your %s is here⟩ 🎁\n"),
        ("One.\r\n\r\n\tTwo.  Three.\u2028Four", "⟨One⟩.\r\n\r\n\t⟨Two⟩.  ⟨Three⟩.\u2028⟨Four⟩"),
        ("Note: it is 10:30; go.", "⟨Note⟩\u00a0: ⟨it is 10:30⟩\u00a0; ⟨go⟩."),
        ("Yes—I know -- so… Well… no…", "⟨Yes⟩—⟨I know⟩ -- ⟨so⟩… ⟨Well⟩… ⟨no⟩…"),
        ("milk\neggs\nbread", "⟨milk⟩\n⟨eggs⟩\n⟨bread⟩"),
        ("Hi Sam,\nthanks a lot.", "⟨Hi Sam⟩,\n⟨thanks a lot⟩."),
        ("> I want to\n> go home.", "> ⟨I want to\n> go home⟩."),
        ("## Title ##\n- [x] one\n  2. two\n---\n", "## ⟨Title⟩ ##\n- [x] ⟨one⟩\n  2. ⟨two⟩\n---\n"),
        ("| Name | Age |\n|:--|--|\n| cat | 3 |", "| ⟨Name⟩ | ⟨Age⟩ |\n|:--|--|\n| ⟨cat⟩ | 3 |"),
        ("Name\tBig city     Age", "⟨Name⟩\t⟨Big city⟩     ⟨Age⟩"),
        ("Run:\n```sh\nsay hello.\n```\nDone.", "⟨Run⟩\u00a0:\n```sh\nsay hello.\n```\n⟨Done⟩."),
        ("---\ntitle: Hi\n---\nHi", "---\ntitle: Hi\n---\n⟨Hi⟩"),
        ("[My Guide]\n\n[Other]\n\n[my guide]: b.html\n", "[My Guide]\n\n⟨[Other]⟩\n\n[my guide]: b.html\n"),
        ('"Who is it? Go away!"', '"⟨Who is it⟩? ⟨Go away⟩!"'),
        ("« Qui est là ? » Personne.", "«\u00a0⟨Qui est là ⟩?\u00a0» ⟨Personne⟩."),
        (" \n12 + 3 = 15 🎉\nhttps://example.com\n", " \n12 + 3 = 15 🎉\nhttps://example.com\n"),
        ("", ""),
    ],
)
def test_layout_is_copied(text, expected):
    assert Scripted().translate(text) == expected


def test_a_wrapped_paragraph_is_read_as_sentences_and_keeps_its_lines():
    text = (
        "  The old man walked along the river, and\n  thought of the letter she had sent from\n  Paris. It was cold.\n"
    )
    model = echo()
    assert model.translate(text) == text
    assert model.read == ["It was cold.", " ".join(text.split()[:-3])]
    assert model.aligned == []
    assert len(read(text, format="lines")) == 4


KEPT = [
    *"%s %d %1$s %(name)s %.2f %@ {} {0} {name} {{user}} ${HOME} $USER %PATH% :name @sam #news --help".split(),  # noqa: SIM905
    *"https://example.com/a_(b)?c=1&d=2#e www.example.org sam@example.com notes.txt /usr/bin snake_case".split(),  # noqa: SIM905
    *["{n, plural, one {# cat} other {# cats}}", "`ls -l | wc`", "C:\\Users\\Sam", "<name>", "$x^2$", "&nbsp;"],
    *["🎁", "👩🏽‍🚀", "🇫🇷", "❤️", "1️⃣", "©", ":-)", "XIV", "HTTP/1.1", "\ufdd0"],
]


@pytest.mark.parametrize("kept", KEPT)
def test_the_network_never_sees_what_is_kept(kept):
    model = Scripted(lambda sentence: sentence.replace("now", "vite"))
    assert model.translate(f"Take {kept} now.") == f"Take {kept} vite."
    assert re.fullmatch(r"Take (Tom |37 )?now\.", *model.read)


@pytest.mark.parametrize("text", ["It is 100% sure, 5%so.", "Say and/or, km/h, well-known.", "It's 20°C at 10:30."])
def test_ordinary_text_is_not_taken_for_placeholders(text):
    assert read(text) == [text]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*KEPT, "Tom", "red", "car.", "and,", "37", "\n"]), max_size=14), st.integers(0, 99))
def test_what_is_kept_survives_whatever_the_network_writes(words, seed):
    text = " ".join(["see", *words, "it."])
    translated = babble(seed).translate(text)
    assert translated.count("\n") == text.count("\n")
    for kept in KEPT:
        assert translated.count(kept) == text.count(kept), kept


def test_named_placeholders_move_and_positional_ones_keep_their_order():
    model = Scripted(lambda sentence: "Le Bob de Tom.")
    assert model.translate(["{who}'s own {what}.", "%s's own %@."]) == ["Le {what} de {who}.", "Le %s de %@."]


def test_a_stand_in_is_never_a_name_in_the_sentence():
    assert read("Tom sent %d to %s.") == ["Tom sent 37 to Bob."]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["Je vois Thomas.", "Je vois bien Tom."], "Je vois bien %s."),
        (["Je vois Tom Tom."], "Je vois %s."),
        (["Je vois."], "Je vois %s."),
        ([""], "I see %s."),
    ],
)
def test_a_lost_or_repeated_stand_in_is_mended(written, expected):
    assert Scripted(lambda sentence: written).translate("I see %s.") == expected


def test_a_lost_number_or_bracket_is_set_aside_for_a_second_try():
    model = Scripted(lambda sentence: sentence.replace("555", "55").replace("1,500", "1 500").replace("(", ""))
    texts = ["Call 555-0142 now.", "Take 1,500 now.", "Ask (a man) now."]
    assert model.translate(texts) == ["Call 555-0142 now.", "Take 1 500 now.", "Ask (a man) now."]
    assert model.batches[1:] == [["Ask a man now."], ["Call 37 now."]]


def test_words_with_characters_that_the_network_lacks_are_left_as_they_are():
    model = echo(unknown="Дмитрй≠")
    assert model.translate("Ask Дмитрий if a ≠ b.") == "Ask Дмитрий if a ≠ b."
    assert model.read == ["Ask Tom if a b."]


def test_signs_that_the_network_lacks_still_divide_sentences():
    model, text = echo(unknown=";()"), "Ask (a man) now; go."
    assert model.translate(text) == text.replace(";", "\u00a0;")
    assert model.read == ["go.", "Ask a man now"]


def test_typographic_quotes_follow_the_target_language():
    assert echo().translate('“Go,” I said, "now."') == '«\u00a0Go,\u00a0» I said, "now."'
    assert echo(pairs=[("fr", "en")]).translate("Le « mot » ici.", format="html") == "Le “mot” ici."


def test_a_label_is_read_in_the_case_that_the_network_knows():
    model = echo()
    model.prefers_lowercase = lambda word: word.lower() in ("open", "the", "door", "price")
    texts = ["Price", "Open The Door", "Open with Price", "Mira Price"]
    assert model.translate(texts) == ["Price", "Open the door", "Open with Price", "Mira Price"]
    assert model.read == ["price", "Mira Price", "open the door", "open with Price"]


def test_the_network_reads_one_spelling():
    assert read("It’s a cafe\u0301 in\u00a0Lon\u00addon.") == ["It's a café in London."]


def test_headings_gain_no_full_stop_and_keep_their_capitals():
    model = Scripted(lambda sentence: "Le début.")
    assert model.translate("THE START\n\nThe start?!") == "LE DÉBUT\n\nLe début\u00a0?!"
    assert model.read[0] == "The start"


@pytest.mark.parametrize(
    ("text", "written", "expected"),
    [
        ("I see a <b>red</b> car.", "Je vois une voiture rouge.", "Je vois une voiture <b>rouge</b>."),
        ("I see a red <b>car</b>.", "Je vois une voiture rouge.", "Je vois une <b>voiture</b> rouge."),
        ("I see a <b>red</b>\u00a0car.", "Je vois une voiture rouge.", "Je vois une voiture <b>rouge</b>."),
        ("I see a \x1b[31mred\x1b[0m car", "Je vois une voiture rouge", "Je vois une voiture \x1b[31mrouge\x1b[0m"),
        ("I see a <b>red</b>\ncar.", "Je vois une voiture rouge.", "Je vois une voiture\n<b>rouge</b>."),
        ("<b>Red</b> car", "Voiture rouge", "Voiture <b>rouge</b>"),
        ("I see the <i>water</i>.", "Je vois l'eau.", "Je vois l'<i>eau</i>."),
        ("I <u>see <i>a</i></u> car.", "Je vois une voiture.", "Je <u>vois <i>une</i></u> voiture."),
        ("I see 👀 a car 🚗!", "Je vois une voiture !", "Je vois 👀 une voiture 🚗 !"),
    ],
)
@pytest.mark.parametrize("format", ["html", "text"])
def test_tags_follow_the_attention(text, written, expected, format):
    assert Scripted(lambda sentence: written).translate(text, format=format) == expected


def test_markdown_emphasis_and_links_follow_the_attention():
    model = Scripted(lambda sentence: "Je vois une voiture rouge.")
    assert model.translate("I [see](a_(b).html) a **red** car.") == "Je [vois](a_(b).html) une voiture **rouge**."
    assert model.read == ["I see a red car."]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<!DOCTYPE html><P CLASS=a>One<p>Two</P >", "<!DOCTYPE html><P CLASS=a>⟨One⟩<p>⟨Two⟩</P >"),
        ("<p>The gate\n   is shut.</p>", "<p>⟨The gate\n   is shut⟩.</p>"),
        ("The gate<br>is shut.", "⟨The gate<br> is shut⟩."),
        ("Hi Sam,<br>thanks<br/>Kim", "⟨Hi Sam⟩,<br>⟨thanks⟩<br/>⟨Kim⟩"),
        ('<a title="a > b. C">Go</a>', '<a title="a > b. C">⟨Go⟩</a>'),
        ("<script>a<b; '<p>Hi'</script><pre>Hi</pre><!-- Hi -->", None),
        ("<div translate=no><div>Hi</div>Hi</div><p>&copy;&nbsp;2020</p>", None),
        ("Run <code>a &lt; b</code> now", "⟨Run <code>a &lt; b</code> now⟩"),
        ("Fish &amp; caf&eacute; &lt;b&gt;", "⟨Fish &amp; café &lt;b&gt;⟩"),
        ("See http://a.org/?b&amp;c now", "⟨See http://a.org/?b&amp;c now⟩"),
        ("<a>Home</a> | <a>Our work</a>", "<a>⟨Home⟩</a> | <a>⟨Our work⟩</a>"),
    ],
)
def test_html(page, expected):
    assert Scripted().translate(page, format="html") == (expected or page)


def test_a_tag_inside_a_word_does_not_split_it():
    assert read("<b>H</b>el<wbr>lo there", format="html") == ["Hello there"]


TAGS = ["<b>", "</b>", '<a href="x">', "</a>", "<p>", "</p>", "<br>", "<img src=a>", "<!--c-->"]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*TAGS, " ", " ", "\n", "red", "Car", ".", "%s", "&lt;"]), max_size=25), st.integers(0, 99)
)
def test_tags_survive_in_order_and_none_is_added_whatever_the_network_writes(pieces, seed):
    page = "".join(pieces)
    assert re.findall("<[^>]*>?", babble(seed).translate(page, format="html")) == re.findall("<[^>]*>?", page)


@settings(max_examples=300)
@given(st.text("aB1 .,:!\n\r\t<>/&;%s{}*_`[]()\"'«»|#-é门\ufdd0\ufdd2\u00a0\u200b\u0301🎁", max_size=50), st.booleans())
def test_a_network_that_copies_loses_no_letter(text, as_html):
    translated = echo().translate(text, format="html" if as_html else "text")
    assert re.findall("[b1门🎁]", html.unescape(translated).lower()) == re.findall(
        "[b1门🎁]", html.unescape(text).lower()
    )


def test_alternatives_differ_and_keep_the_layout():
    model = Scripted(lambda sentence: ["Oui.", "Si.", "Oui."] if sentence == "Yes." else ["Non."])
    (result,) = Task([model], ["- Yes.\n- No."], alternatives=5).run()
    assert (result.text, result.alternatives) == ("- Oui.\n- Non.", ["- Si.\n- Non."])


def test_a_list_is_one_batch_and_gives_a_list():
    model = Scripted()
    assert model.translate(iter(["One.", "", "Two."]), beam_size=2) == ["⟨One⟩.", "", "⟨Two⟩."]
    assert (model.batches, model.beam_sizes) == ([["One.", "Two."]], [2])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("a\ud800", {}, "character 2"),
        (["a", None], {}, "found NoneType"),
        (3, {}, "found int"),
        ("a", {"format": "pdf"}, "format: expected"),
        ("a", {"beam_size": 0}, "from 1 to 16"),
        ("a", {"target": "de"}, "target: 'de' is not supported; the pairs are en-fr"),
    ],
)
def test_bad_input_is_named(texts, options, message):
    with pytest.raises(InputError, match=message):
        Scripted().translate(texts, **options)


@pytest.mark.parametrize(
    "page",
    [
        '<p translate="no">Stay.</p><p>Go.</p>',
        "<p translate=no>Stay <b>here</b>.<p>Go.",
        "<div><p translate=no>Stay.</div>Go.",
        "<div class='a notranslate'><div>Stay.</div>Stay.</div>Go.",
        "<ul><li class=notranslate>Stay.<ul><li>Stay.</ul>Stay.<li>Go.</ul>",
        "<ul><li class=notranslate>Stay.</ul>Go.",
        "<table><tr translate=no><td>Stay.<td>Stay.<tr><td translate=no>Stay.<td>Go.</table>",
        "<select><option translate=no>Stay.<option>Go.</select>",
    ],
)
def test_an_element_that_is_left_alone_ends_with_or_without_its_end_tag(page):
    assert Scripted().translate(page, format="html") == page.replace("Go.", "⟨Go⟩.")
