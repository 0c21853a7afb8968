"""Where sentence pairs come from: files, a folder of splits, or a standard set."""

import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from heedful.model.errors import InputError
from heedful.model.translation.languages import detect
from heedful.training.download import download
from heedful.training.translation.pairs import Pair, read_aligned, read_table

Split = Literal["train", "valid", "test"]

TATOEBA = "https://www.manythings.org/anki/"
MULTI30K = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw/"
STEMS = {"train": ["train"], "valid": ["valid", "dev", "val"], "test": ["test", "test_2016_flickr"]}  # Multi30k's last
MOST_HELD_OUT = 1000  # source sentences


@dataclass(frozen=True)
class Corpus:
    """The pairs for translating between `languages`, in `paths` or else in the `standard` set."""

    languages: tuple[str, str]
    paths: Sequence[Path] = ()
    standard: Literal["tatoeba", "multi30k"] | None = None

    def read(self, split: Split) -> list[Pair]:
        """Files that are named one by one are read whole, whatever the split."""
        if self.standard == "tatoeba":
            return self._tatoeba(split)
        if self.standard == "multi30k":
            return self._multi30k(split)
        if not (files := self._files(split)):
            aligned = " and ".join(f"{split}.{language}" for language in self.languages)
            raise InputError(f"{self.paths[0]} holds neither {split}.tsv nor {aligned}, gzipped or not")
        if len(files) > 2:
            raise InputError(f"expected one tab-separated file or two aligned files, and got {len(files)} files")
        return self._oriented(read_table(files[0], self.languages) if len(files) == 1 else read_aligned(*files))

    def for_training(self) -> tuple[list[Pair], list[Pair]]:
        """The train and valid splits. Where there is no valid split, a twentieth of the sentences is held out."""
        train = self.read("train")
        if self.standard or self._files("valid") not in ([], self.paths):
            return train, self.read("valid")
        sources = sorted({source for source, _ in train}, key=lambda source: (_hash(source), source))
        if len(sources) < 2:
            raise InputError("training needs at least two different sentences, since one is held out")
        held = set(sources[: min(MOST_HELD_OUT, len(sources) // 20 + 1)])
        return [pair for pair in train if pair[0] not in held], [pair for pair in train if pair[0] in held]

    def _files(self, split: Split) -> Sequence[Path]:
        if len(self.paths) != 1 or not self.paths[0].is_dir():
            return self.paths
        for stem in STEMS[split]:
            for kinds in (["tsv"], self.languages):
                candidates = ([self.paths[0] / f"{stem}.{kind}{end}" for end in ("", ".gz")] for kind in kinds)
                files = [path for paths in candidates if (path := next(filter(Path.is_file, paths), None))]
                if len(files) == len(kinds):
                    return files
        return []

    def _oriented(self, pairs: list[Pair]) -> list[Pair]:
        """The source comes first, unless both sides plainly read the other way round."""
        sample = pairs[:: len(pairs) // 50 + 1]
        found = [detect(" ".join(pair[side] for pair in sample), self.languages) for side in (0, 1)]
        source, target = self.languages
        if source == target or [each.language for each in found if each.confidence > 99] != [target, source]:
            return pairs
        print(f"the pairs have {target} first and {source} second, so they are read the other way", file=sys.stderr)
        return [(second, first) for first, second in pairs]

    def _tatoeba(self, split: Split) -> list[Pair]:
        """Split 97:1:2 by the English sentence, so that its several translations stay together."""
        from iso639 import Lang, is_language

        others = [language for language in self.languages if language != "en"]
        if len(others) != 1 or not is_language(others[0]):
            raise InputError(f"tatoeba pairs English with another language, and not {' with '.join(self.languages)}")
        name = f"{Lang(others[0]).pt3}-eng.zip"
        buckets = {"valid": range(1), "test": range(1, 3), "train": range(3, 100)}[split]
        everything = read_table(download(TATOEBA + name, f"tatoeba/{name}"), self.languages)
        pairs = [pair for pair in everything if _hash(pair[0]) % 100 in buckets]
        if not pairs:
            raise InputError(f"{name} is too small to have a {split} split")
        return pairs if self.languages[0] == "en" else [(second, first) for first, second in pairs]

    def _multi30k(self, split: Split) -> list[Pair]:
        if not set(self.languages) <= {"en", "de", "fr"}:
            raise InputError(f"multi30k has en, de and fr, and not {' with '.join(self.languages)}")
        names = [f"{STEMS[split][-1]}.{language}.gz" for language in self.languages]
        return read_aligned(*(download(MULTI30K + name, f"multi30k/{name}") for name in names))


def _hash(sentence: str) -> int:
    return zlib.crc32(sentence.encode())
