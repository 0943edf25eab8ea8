"""What the recipes share. `nsys recipe` puts this folder on the import path."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from nsys_recipe.lib import nsys_path, recipe
from nsys_recipe.lib.args import Option

try:
    from nsyspipe import NsyspipeError
    from nsyspipe.report.document import Section, as_markdown
    from nsyspipe.report.terminal import show
    from nsyspipe.support.text import printable
except ModuleNotFoundError as error:
    sys.exit(f"nsys runs recipes with {sys.executable}, which lacks {error.name}. Install nsyspipe there.")

Outputs = tuple[dict[str, Any], list[Section], str]  # the JSON, the text and the page


def _trace(report: Path) -> Path:
    """A capture's export is cut to the steps that the capture did not disturb, and its report is not."""
    export = report.with_suffix(".sqlite")
    return export if export.exists() and report.with_name("manifest.json").exists() else report


class Recipe(recipe.Recipe):
    status = 0

    def analyse(self, traces: list[Path], arguments: Any) -> Outputs:
        raise NotImplementedError

    def run(self, context: Any) -> None:
        super().run(context)
        # The nsys that runs the recipe exports the reports too.
        os.environ.setdefault("NSYSPIPE_NSYS", nsys_path.find_installed_file("nsys"))
        try:
            self._check_output()
            traces = [_trace(Path(report)) for report in self._parsed_args.input]
            document, sections, page = self.analyse(traces, self._parsed_args)
        except NsyspipeError as error:
            print("nsyspipe:", *map(printable, str(error).splitlines()), file=sys.stderr)
            sys.exit(2)
        files = {
            "result.json": json.dumps(document, indent=2),
            "report.md": as_markdown(sections),
            "report.html": page,
        }
        for name, text in files.items():
            Path(self.add_output_file(name)).write_text(f"{text}\n", encoding="utf-8")
        self.create_analysis_file()
        show(sections)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self.status and not exception[0]:  # leaving any sooner would make nsys delete the output
            print(f"Generated:\n    {self.output_dir}")
            sys.exit(self.status)

    def _check_output(self) -> None:
        arguments = self._parsed_args
        if arguments.output and arguments.force_overwrite:
            folder = Path(arguments.output).resolve()
            inputs = filter(None, [*arguments.input, *arguments.rules, self.get_parsed_arg("model")])
            if any(Path(path).resolve().is_relative_to(folder) for path in inputs):
                raise NsyspipeError(
                    f"--force-overwrite would delete the inputs in {folder}. Change --output."
                )

    @classmethod
    def get_argument_parser(cls) -> Any:
        parser = super().get_argument_parser()
        parser.add_recipe_argument(Option.INPUT, required=True)
        parser.add_recipe_argument(
            "--rules", metavar="FILE", action="append", default=[], help="Your own kernel rules."
        )
        return parser
