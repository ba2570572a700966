"""Reads the comments that mark a racy program's lines, and compares findings with them."""

import ast


class Marked:
    """`programs` has for each: its lines, the line of each mark, and the kind of its race."""

    def __init__(self, path):
        self.path, self.programs = path, {}
        source = path.read_text()
        for node in ast.parse(source).body:
            if "program" not in map(ast.unparse, getattr(node, "decorator_list", [])):
                continue
            lines, marks = range(node.lineno, node.end_lineno + 1), {}
            for line in lines:
                comment = source.splitlines()[line - 1].partition("  # ")[2]
                for mark in comment.split(", "):
                    label, _, kind = mark.partition(": ")
                    if label in ("allocated", "handed over", "first", "then"):
                        marks |= {label: line} | ({"kind": kind} if kind else {})
            self.programs[node.name] = lines, marks

    def _lines(self, site):
        """A mark may be on the call of a helper."""
        stack = site["stack"] if site else []
        return [frame["line"] for frame in stack if frame["file"] == str(self.path)]

    def findings_in(self, name, findings):
        lines = set(self.programs[name][0])
        return [found for found in findings if lines & set(self._lines(found["later"]["site"]))]

    def is_named(self, name, findings):
        marks = dict(self.programs[name][1])
        kind = marks.pop("kind")
        for found in findings:
            sites = {
                "allocated": found["earlier"]["block"]["allocated"],
                "handed over": (found["hand_over"] or {}).get("site"),
                "first": found["earlier"]["site"],
                "then": found["later"]["site"],
            }
            has_lines = all(line in self._lines(sites[mark]) for mark, line in marks.items())
            if has_lines and found["kind"] == kind:
                return True
        return False

    def missed(self, findings):
        return [name for name in self.programs if not self.is_named(name, findings)]
