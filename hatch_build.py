"""Put the script that draws the pages' charts into the wheel.

vl-convert bundles Vega, Vega-Lite and their loader into under 1 MB, but takes over 80 MB itself. So only the
build needs it. The script gets a package of its own, which an editable install finds too.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import vl_convert
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NOTICE = """/*! Vega, Vega-Lite and Vega-Embed: Copyright (c) University of Washington Interactive Data Lab.
BSD 3-Clause licence: https://github.com/vega/vega/blob/main/LICENSE */
"""


class BundleVega(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = TemporaryDirectory()
        package = Path(self._folder.name)
        (package / "__init__.py").touch()
        (package / "vega.js").write_text(NOTICE + vl_convert.javascript_bundle(), encoding="utf-8")
        build_data["force_include"][str(package)] = "nsyspipe_vega"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
