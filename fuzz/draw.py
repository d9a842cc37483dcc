"""Reads a fuzzer's bytes as a list of choices, so that every input is a few edits to something sound."""

import copy

NUMBERS = [0, 1, -1, 2, 3, 31, 32, 64, 255, 256, 1023, 1024, 2**16, 2**21, 2**21 + 1, 2**31, 2**32 - 1, 2**63, 10**400]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 1e-320, 1e-45, 1e-30, 1e30, 3e38, 1e308, float("inf"), float("nan")]
TEXTS = ["", " ", "0", "é", "\0", "\ud800", "{}", "../x", "²", "9" * 5000, "[/b]\x1b[2J<script>"]


class Draw:
    """Once the bytes are used up, every choice is the first."""

    def __init__(self, data):
        self._data, self._at = data, 0

    def __bool__(self):
        return self._at < len(self._data)

    def bytes(self, count):
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, limit):
        return int.from_bytes(self.bytes(1 if limit <= 256 else 3), "little") % limit

    def pick(self, choices):
        return choices[self.below(len(choices))]

    def times(self, most):
        """Counts up while there are bytes left."""
        return (index for index in range(self.below(most + 1)) if self)

    def text(self):
        return self.bytes(self.below(12)).decode(errors="replace")

    def value(self, words, depth=2):
        """Any JSON value. `words` are strings that mean something to the parser."""
        makers = [
            lambda: self.pick(NUMBERS),
            lambda: self.below(256),
            lambda: self.pick(FLOATS),
            lambda: self.pick([None, True, False]),
            lambda: self.pick(words),
            lambda: self.pick(TEXTS),
            self.text,
            lambda: [self.value(words, depth - 1)] * self.below(8),
            lambda: {self.pick(words): self.value(words, depth - 1) for _ in self.times(3)},
        ]
        return self.pick(makers if depth else makers[:-2])()

    def like(self, old, words):
        """Another value of the same type, which gets past the checks of types."""
        if isinstance(old, list):
            return self.pick([[], old[:1], old[1:], old * 2, old[::-1]])
        choices = {bool: [not old], int: NUMBERS, float: FLOATS, str: self.pick([words, TEXTS]), dict: [{}]}
        return self.pick(choices.get(type(old), [0, 1.0, "", []]))

    def edited(self, root, words, most=4):
        """A copy of a JSON object, with members replaced, dropped or added at any depth."""
        root = dict(root)
        for _ in self.times(most):
            parent = root
            while parent:
                key = self.pick(list(parent)) if isinstance(parent, dict) else self.below(len(parent))
                if not (isinstance(parent[key], dict | list) and parent[key] and self.below(16)):
                    break
                parent[key] = copy.copy(parent[key])
                parent = parent[key]
            action = self.below(4) if parent else 3
            if action == 3 and isinstance(parent, dict):
                parent[self.pick(words)] = self.value(words)
            elif action == 2:
                del parent[key]
            else:
                parent[key] = self.value(words) if action == 1 else self.like(parent[key], words)
        return root

    def garbled(self, data):
        """The bytes with a few overwritten, put in or cut off. Most often they are left alone."""
        data = bytearray(data)
        for _ in self.times(0 if self.below(4) else 3):
            at = self.below(len(data) + 1)
            patch = self.pick([self.bytes(1), b"\xff" * 8, b"\0" * 4, b"\n", b"[" * 5000])
            data[at : self.pick([at + len(patch), at, len(data)])] = patch
        return bytes(data)


def words_in(value):
    """The keys and the short strings in a JSON value."""

    def walk(each):
        if isinstance(each, dict):
            yield from each
        if isinstance(each, dict | list):
            for member in each.values() if isinstance(each, dict) else each:
                yield from walk(member)
        elif isinstance(each, str) and len(each) < 40:
            yield each

    return sorted(set(walk(value)))
