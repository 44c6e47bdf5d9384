"""An import-linter contract that lists what each package may import. pyproject.toml has the list."""

from importlinter import Contract, ContractCheck, fields, output


class TableField(fields.Field):
    def parse(self, raw_data):
        return raw_data


class MayImport(Contract):
    """The option `packages` gives, for each package, the packages or modules that it may import beside `core`."""

    packages = TableField()

    def check(self, graph, verbose):
        allowed = self.packages
        problems = []
        for importer in sorted(graph.find_descendants("tinyds")):
            package = importer.split(".")[1]
            if package not in allowed:
                problems.append(f"{importer} is in no package of the list.")
                continue
            prefixes = tuple(f"tinyds.{name}." for name in (package, "core", *allowed[package]))
            for imported in sorted(graph.find_modules_directly_imported_by(importer)):
                is_ours = imported.split(".")[0] == "tinyds"
                if is_ours and "*" not in allowed[package] and not f"{imported}.".startswith(prefixes):
                    problems.append(f"{importer} may not import {imported}.")
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem, bold=False)
