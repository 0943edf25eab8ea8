"""A GPU's peaks by its name, as people type it or as the driver gives it."""

import re
from typing import NamedTuple

from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.shapes import Format


class Card(NamedTuple):
    name: str
    gigabytes_per_second: int
    gibibytes: int
    teraflops: tuple[int, ...]  # without sparsity, at 16, 8 and 4 bits, as far as it has such floats
    words: str = ""  # a pattern for the words that tell it from the others of its family


_HOPPER, _HOPPER_NVL, _HOPPER_PCIE = (989, 1979), (836, 1671), (757, 1513)
_PRO_6000 = (500, 1000, 2000)
# docs/floor.md gives the sources. A name that leaves the variant open gets the last, and a note.
FAMILIES = {
    "(?:rtx)?(?:pro6000|6000pro)": [
        Card("RTX PRO 6000 Server", 1597, 96, _PRO_6000, "server"),
        Card("RTX PRO 6000 Workstation", 1792, 96, _PRO_6000, "workstation|maxq"),
    ],
    "h100": [
        Card("H100 PCIe", 2000, 80, _HOPPER_PCIE, "pcie"),
        Card("H100 NVL", 3900, 94, _HOPPER_NVL, "nvl"),
        Card("H100 SXM", 3350, 80, _HOPPER, "sxm|hbm3"),
    ],
    "h800": [
        Card("H800 PCIe", 2000, 80, _HOPPER_PCIE, "pcie"),
        Card("H800 NVL", 3900, 94, _HOPPER_NVL, "nvl"),
        Card("H800", 3350, 80, _HOPPER),
    ],
    "h200": [Card("H200", 4800, 141, _HOPPER)],
    "gh200": [
        Card("GH200 96GB", 4000, 96, _HOPPER, "^(?!.*(?:14[14]g|hbm3e)).*(?:96g|120g|480g|hbm3)"),
        Card("GH200 144GB", 4900, 144, _HOPPER, "14[14]g|hbm3e"),
    ],
    "h20": [Card("H20-3e", 4800, 141, (148, 296), "3e|141g"), Card("H20", 4000, 96, (148, 296))],
    "b200": [Card("B200", 8000, 180, (2250, 4500, 9000))],
    "gb200": [Card("GB200", 8000, 186, (2500, 5000, 10000))],
    "b300": [Card("B300", 8000, 269, (2250, 4500, 14000))],
    "gb300": [Card("GB300", 8000, 278, (2500, 5000, 15000))],
    "gb10|dgxspark": [Card("GB10", 273, 128, (213, 214, 500))],
    "a100": [
        Card("A100 40GB", 1555, 40, (312,), "40gb?"),
        Card("A100 80GB PCIe", 1935, 80, (312,), "pcie"),
        Card("A100 80GB SXM", 2039, 80, (312,), "sxm"),
    ],
    "l40s?": [Card("L40S", 864, 48, (362, 733))],
    "l4": [Card("L4", 300, 24, (121, 242))],
    "(?:rtx)?3090": [Card("RTX 3090", 936, 24, (142,))],
    "(?:rtx)?4090": [Card("RTX 4090", 1008, 24, (330, 661))],
    "(?:rtx)?5090": [Card("RTX 5090", 1792, 32, (419, 838, 1676))],
}
# GB/s in one direction over all of a GPU's links: the most that a card of that name can have.
_LINKS = {
    "GB10": 25,
    "G?B[23]00": 900,
    "G?H[128]0": 450,
    "A100": 300,
    "RTX (PRO|5090|3090)": 64,
    "L4|RTX 4090": 32,
}
# Any other word (Laptop, MIG, Ti) may mean other memory, so it is refused.
_HARMLESS = (
    r"nvidia|geforce|blackwell|edition|server|workstation|maxq|pcie|nvl(?:72)?|sxm\d?|ac|pc|hbm\de?|3e"
    r"|(?:24|32|40|48|80|94|96|120|141|144|180|192|288|480)gb?"
)


def card_named(gpu: str) -> tuple[Card | None, list[str]]:
    """The card that a name means, and a note if it could mean another."""
    squashed = re.sub(r"[\W_]", "", gpu.lower())
    for family, cards in FAMILIES.items():
        if match := re.fullmatch(f"(?:nvidia|geforce|blackwell)*(?:{family})((?:{_HARMLESS})*)", squashed):
            if card := next((card for card in cards if re.search(card.words, match[1])), None):
                return card, []
            *others, card = cards
            choices = " or ".join(f'"{each.name}" ({each.gigabytes_per_second} GB/s)' for each in others)
            return card, [f"The GPU is taken to be the {card.name}. If it is not, give --gpu {choices}."]
    return None, []


class Gpu(NamedTuple):
    name: str | None
    bytes_per_second: float
    teraflops: tuple[float, ...]  # as a card's; empty if unknown
    memory_bytes: int | None
    notes: list[str]
    link_bytes_per_second: float | None = None

    def reading_ms(self, size: float) -> float:
        return 1e3 * size / self.bytes_per_second

    def multiplying_ms(self, flops: float, format: Format) -> float:
        """A format that the GPU lacks is widened to 16 bits. INT8 has twice that rate at most."""
        if not self.teraflops:
            return 0.0
        sixteen = self.teraflops[0]
        peaks = {"int8": 2 * sixteen, **dict(zip(("fp8", "fp4"), self.teraflops[1:], strict=False))}
        return flops / peaks.get(format.multiplied_in, sixteen) / 1e9


def find_gpu(name: str | None, bytes_per_second: float | None, teraflops: float | None) -> Gpu:
    """The figures that are given win over those of the name."""
    card, notes = card_named(name or "")
    if bytes_per_second is not None:
        notes = []
    elif card:
        name, bytes_per_second = card.name, card.gigabytes_per_second * 1e9
    elif name is None:
        raise NsyspipeError("the GPU's memory bandwidth is not known. Give --gpu NAME or --bandwidth GB/s.")
    else:
        known = ", ".join(card.name for cards in FAMILIES.values() for card in cards)
        raise NsyspipeError(
            f"the bandwidth of {name!r} is not known. Give --bandwidth in GB/s, or one of: {known}."
        )
    if not 1e9 <= bytes_per_second <= 1e15:
        raise NsyspipeError(
            f"a memory bandwidth of {bytes_per_second / 1e9:g} GB/s is not plausible. Give 1 to 1000000 GB/s."
        )
    peaks: tuple[float, ...] = card.teraflops if card else ()
    if teraflops is not None:
        if not 1 <= teraflops <= 1e6:
            raise NsyspipeError(f"a peak of {teraflops:g} TFLOPS is not plausible. Give 1 to 1000000.")
        peaks = (teraflops, 2 * teraflops, 4 * teraflops)
    if not peaks:
        notes = ["Arithmetic is not counted, since the GPU's peak is not known. Give --gpu or --tflops."]
    if not card:
        return Gpu(name, bytes_per_second, peaks, None, notes)
    link = next(rate * 1e9 for family, rate in _LINKS.items() if re.match(family, card.name))
    return Gpu(name, bytes_per_second, peaks, card.gibibytes << 30, notes, link)
