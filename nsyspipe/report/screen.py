"""A result in a terminal."""

from nsyspipe.report.attribution import sections
from nsyspipe.report.terminal import show
from nsyspipe.result import Attribution


def show_result(result: Attribution, *, full: bool = False, with_layer: bool = False) -> None:
    show(sections(result, with_layer=with_layer))
