"""Edits a file of racy programs as each finding's fix says, at the lines that it names.

Only the words of the fix decide what is done. A stream must be one that the program can name.
"""

import ast
import re

_CONSUMERS = re.compile(r"(torch|cupy|jnp|numba)\.(from_dlpack|as_tensor|asarray|as_cuda_array)")
_LINE = r"\S+:(\d+)"


class Mender:
    def __init__(self, source, streams):
        self._tree = ast.parse(source)
        self._names = {f"{handle:#x}": name for name, handle in streams.items()}
        self._names["default"] = "default"
        nodes = list(ast.walk(self._tree))
        self._statements = [node for node in nodes if isinstance(node, ast.stmt)]
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._program, self._exported = None, set()

    def source(self):
        return "from support import remedies\n" + ast.unparse(self._tree)

    def program_of(self, finding):
        programs = [node for node in self._tree.body if getattr(node, "decorator_list", None)]
        for frame in finding["later"]["site"]["stack"] + finding["earlier"]["site"]["stack"]:
            name = frame["function"].partition(".")[0]
            if any(node.name == name for node in programs):
                return name

    def _at(self, line):
        around = [node for node in self._statements if node.lineno <= int(line) <= node.end_lineno]
        return min(around, key=lambda node: (node.end_lineno - node.lineno, -node.lineno))

    def _block_of(self, node):
        parent = self._parents[node]
        return parent.body if node in parent.body else parent.orelse

    def _add(self, line, where, remedy):
        """Other programs may share the line, in a helper."""
        node = self._at(line)
        new = ast.parse(f"if remedies.is_in({self._program!r}): remedies.{remedy}").body[0]
        block = self._block_of(node)
        block.insert(block.index(node) + (where == "after"), new)

    def _stream(self, use):
        assert use["stream"] in self._names, f"{self._program} cannot name that stream"
        return repr(self._names[use["stream"]])

    def _export(self, line, make, producer):
        """In place of the consumer's own call. If it has none, it was given the array itself."""

        class Consumers(ast.NodeTransformer):
            def visit_Call(self, call):
                if not _CONSUMERS.fullmatch(ast.unparse(call.func)):
                    return self.generic_visit(call)
                array = re.sub(r"^export\((.*)\)$", r"\1", ast.unparse(call.args[0]))
                return ast.parse(make.format(array), mode="eval").body

        class Arguments(ast.NodeTransformer):
            def visit_Name(self, name):
                if isinstance(name.ctx, ast.Store):
                    return name
                text = f"{make.format(name.id)} if remedies.is_of({name.id}, {producer!r}) else "
                return ast.parse(text + name.id, mode="eval").body

        node = self._at(line)
        if node in self._exported:
            return
        self._exported.add(node)
        (Consumers if _CONSUMERS.search(ast.unparse(node)) else Arguments)().visit(node)

    def _wrap(self, finding, make, method, line):
        consumer = "earlier" if finding["kind"] == "early reuse" else "later"
        if "stream=stream" in method:
            stream = f"remedies.stream({self._stream(finding[consumer])})"
            method = method.replace("stream=stream", f"stream={stream}")
        self._export(line, f"{make}.{method}", finding["hand_over"]["producer"])

    def _drop(self, line):
        node = self._at(line)
        block = self._block_of(node)
        block[block.index(node)] = ast.Pass()

    def _move_before_capture(self, line):
        node = self._at(line)
        self._drop(line)
        block = self._block_of(capture := self._parents[node])
        block.insert(block.index(capture), node)

    def apply(self, finding):
        self._program = self.program_of(finding)
        earlier, later = finding["earlier"], finding["later"]

        def says(pattern):
            return re.match(pattern, finding["fix"])

        if at := says(rf"before {_LINE}, have its stream wait for the other"):
            self._add(at[1], "before", f"wait({self._stream(later)}, {self._stream(earlier)})")
        elif at := says(rf"after {_LINE}, have the stream of"):
            self._add(at[1], "after", f"wait({self._stream(later)}, {self._stream(earlier)})")
        elif at := says(rf"before {_LINE}, wait for the work of {_LINE}: record an event"):
            self._add(at[2], "after", f"record({self._stream(earlier)})")
            self._add(at[1], "before", "await_events()")
        elif at := says(rf"before {_LINE}, call jax.block_until_ready"):
            self._add(at[1], "before", "block_until_ready(locals())")
        elif at := says(rf"after {_LINE}, call stream.synchronize"):
            self._add(at[1], "after", f"synchronize({self._stream(earlier)})")
        elif at := says(rf"after {_LINE}, call (tensor|buffer).record_stream"):
            self._add(at[1], "after", f"record_{at[2]}s(locals(), {self._stream(earlier)})")
        elif at := says(rf"use interop.wrap\(array\).(\w+\(.*?\)) at {_LINE}"):
            self._wrap(finding, "remedies.interop.wrap({})", at[1], at[2])
        elif at := says(rf"after {_LINE}, on that thread, .* buffer.(\w+\(.*?\)) at {_LINE}"):
            self._add(at[1], "after", f"wrap_all(locals(), {finding['hand_over']['producer']!r})")
            self._wrap(finding, "remedies.buffer_of({})", at[2], at[3])
        elif at := says(rf"make the array of {_LINE} before the capture"):
            self._move_before_capture(at[1])
        elif at := says(rf"do not clear cuBLAS's workspaces, as {_LINE}"):
            self._drop(at[1])
        elif says("keep the array from"):
            self._add(earlier["site"]["line"], "after", "keep(locals())")
            freed = earlier["block"]["freed"]
            if freed and "resize_" in ast.unparse(self._at(freed["line"])):  # "at that size"
                self._drop(freed["line"])
        else:
            raise AssertionError(f"{self._program} cannot follow this: {finding['fix']}")
