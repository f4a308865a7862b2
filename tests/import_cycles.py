"""A contract for import-linter, which pyproject.toml names: no module imports itself by way of others.

The built-in `acyclic_siblings` compares folders. It misses a circle through a package's own `__init__.py`, and refuses
two folders that use each other's modules in no circle. pyright takes `from . import sibling` for a circle.
"""

from importlinter import Contract, ContractCheck, output


class NoCycles(Contract):
    """The graph also has the imports inside functions and under `TYPE_CHECKING`."""

    def check(self, graph, verbose, **kwargs):
        cycles = {}
        for importer in sorted(graph.modules):
            for imported in sorted(graph.find_modules_directly_imported_by(importer) - {importer}):
                if way_back := graph.find_shortest_chain(imported, importer):
                    cycles.setdefault(frozenset(way_back), [importer, *way_back])
        return ContractCheck(kept=not cycles, metadata={"cycles": list(cycles.values())})

    def render_broken_contract(self, check):
        for cycle in check.metadata["cycles"]:
            output.print_error("\n    -> ".join(cycle))
            output.new_line()
