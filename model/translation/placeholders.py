"""What a translation must leave as it is, in any format."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import regex

from heedful.model.translation.masked import CLOSE, INVISIBLE, MASKS, OPEN, WORD, Masked

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # scripts without spaces
LETTER = rf"[\w--[{UNSPACED}]]"  # continues a word
_HANDLED = "’…;:"  # respelled for the network, or taken off the end of what it reads
_PLAIN = rf"""[^\s<>`|"“”«»()\[\]{MASKS}{UNSPACED}]"""  # may stand in an address
_ADDRESS = rf"""(?:{_PLAIN}|\({_PLAIN}*+\)|\[{_PLAIN}*+\])+(?<![.,;:!?…'’*_])"""


def compile_pattern(source: str) -> regex.Pattern[str]:
    return regex.compile(source, regex.VERBOSE | regex.V1)


# Each alternative starts only at the start of a run or is bounded, so that a search takes linear time.
KEPT_WORDS = compile_pattern(
    rf"""(?P<word>
        (?<!{LETTER})(?:[a-z][a-z+]{{1,15}}://|www\.|mailto:){_ADDRESS}
      | (?<![\w.+\-])[\w.+\-]++@[\w\-]++(?:\.[\w\-]++)+                              # sam@example.com
      | (?<![\w/.~{CLOSE}])(?:~?/|\.\.?/|[A-Z]:\\)(?=[\w.]){_ADDRESS}             # /usr/bin  C:\Users
      | [$%\#]?\{{(?:[^{{}}]{{1,200}}+|\{{[^{{}}]{{0,200}}+\}}){{0,20}}+\}}          # {{0}}  ${{name}}  {{{{ user }}}}
      | (?<![\d.,])\d[\d.,]*+–\d++(?:[.,]\d++)*+                                     # 1914–18
      | (?<![\w'’])(?:I[IVX]|[VX][IVX])[IVX]{{0,5}}(?!\w)                            # XIV
      | <%[^<>]{{1,200}}%> | %[A-Z_]{{2,40}}% | \$[A-Za-z_]\w*+
      | (?<!\d)%(?:\d\$|\(\w{{1,40}}\))?[\-+\#]?\d{{0,3}}(?:\.\d\d?)?l{{0,2}}[sdifuxXegr@] # %s  %1$d  %(name)s
      | (?<![\w%])%\d\d?(?!\w)
      | (?<![\w@\#\-:])(?:[@\#]|:(?![DP]\b))[A-Za-z]\w*+(?:-\w++)*+                 # @sam  #news  :name
      | (?<![^\s(])(?:--[a-z][\w\-]*+|-[A-Za-z](?![\w'’]))                           # --help  -v
      | (?<!\w)(?:[A-Z]{{1,9}}[/\-]?|v)\d\w*+(?:[.\-]\d\w*+)*+                        # HTTP/1.1  A4  v2.0
      | (?<![\w\-./])(?:[\w\-]++[./]){{0,20}}[\w\-]{{2,}}+\.[a-z][a-z0-9]{{1,4}}(?!\w)(?:/{_ADDRESS})?  # notes.txt
      | (?<!\w)(?=\w*?[^\W_]_[^\W_])\w++                                             # snake_case
      | (?<![!-~])[!-~]{{80,}}+(?<=[\w=]{{30}}\W{{0,9}})                             # a key or a hash
    )"""
)
_SIGNS = compile_pattern(
    rf"""(?P<close>\x1b\[0?m) | (?P<open>\x1b\[[\d;]{{1,20}}m)  # a terminal's colours
    | (?P<loose>
        (?:[0-9\#*]\ufe0f?\u20e3|(?![°№])[\p{{So}}\p{{Extended_Pictographic}}\p{{Emoji_Modifier}}\p{{Co}}])
        [\u200d\p{{Grapheme_Extend}}]*+
      | (?<!\S)[:;]-?[()DP](?!\w) | %% | \\[nrt] | [\p{{Cc}}\p{{Bidi_Control}}--\s]
    )
    | (?P<open>[«„][^\S\n]?|(?<![^\s(\[—–\-:{OPEN}])["“](?=\S))
    | (?P<close>[^\S\n]?»|["“”])
    | (?P<open>(?<![^\s(\[—–{OPEN}])‘(?=\w))
    | (?P<close>(?<=[.,!?…])['’](?!\w))"""
)
_RUNS = compile_pattern(rf"(?P<word>(?<!{LETTER}){LETTER}*+{WORD}(?:{LETTER}|[\ /\-]?{WORD})*+)")
_QUOTE = regex.compile(r"(?:\h|&nbsp;)?[«»“”„](?:\h|&nbsp;)?")
_QUOTES = {"en": ("“", "”"), "fr": ("«\u00a0", "\u00a0»"), "de": ("„", "“")}


def hide_placeholders(paragraph: Masked) -> Masked:
    """Set aside addresses, placeholders, identifiers, emoji and quotation marks."""
    return hide_runs(paragraph.hide(KEPT_WORDS).hide(_SIGNS))


def hide_runs(paragraph: Masked) -> Masked:
    """Make one kept word of those that stand together, with any letters that touch them: {first} {last}, %dth."""
    return paragraph.hide(_RUNS) if WORD in paragraph.text else paragraph


def restyle_quotes(paragraph: Masked, language: str) -> Masked:
    """Typographic quotation marks as `language` writes them. Straight ones may be syntax, and stay."""
    if language not in _QUOTES:
        return paragraph
    styled = dict(zip((OPEN, CLOSE), map(paragraph.escape, _QUOTES[language]), strict=True))
    pairs = zip(paragraph.masks, paragraph.kept, strict=True)
    return replace(
        paragraph, kept=tuple(styled.get(mask, kept) if _QUOTE.fullmatch(kept) else kept for mask, kept in pairs)
    )


def unknown_hider(characters: Iterable[str], knows: Callable[[str], bool]) -> Callable[[Masked], Masked]:
    """A function that sets aside the words and signs that a translator has no tokens for."""
    unknown = {c for c in characters if not (c.isspace() or c in MASKS + INVISIBLE + _HANDLED or knows(c))}
    if not unknown:
        return lambda sentence: sentence
    among = "".join(f"\\U{ord(character):08x}" for character in sorted(unknown))
    pattern = compile_pattern(
        rf"""(?P<word>(?<!{LETTER})(?={LETTER}*?[[{among}]&&{LETTER}]){LETTER}++|[[{among}]&&\w])
        | (?P<open>[[{among}]&&\p{{Ps}}]) | (?P<close>[[{among}]&&\p{{Pe}}]) | (?P<loose>[{among}])"""
    )
    return lambda sentence: hide_runs(sentence.hide(pattern))
