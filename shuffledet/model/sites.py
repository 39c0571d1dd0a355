"""Reads `--attention NAME[@SITE,...]`."""

from collections.abc import Mapping

from shuffledet.errors import InputError
from shuffledet.model.heads import Level
from shuffledet.model.registry import find_attention
from shuffledet.model.spec import ModelSpec


def place_attention(spec: ModelSpec, levels: Mapping[int, Level]) -> dict[int, str]:
    """Row number → the block that follows it."""
    name, at, wanted = spec.attention.replace(" ", "").partition("@")
    if name.lower() == "none" and not at:
        return {}
    block = find_attention(name)

    def site_name(number: int) -> str:
        return f"p{levels[number].stride.bit_length() - 1}"  # level k has stride 2^k

    named = {site_name(number): number for number in spec.rows[-1].sources}
    named |= {f"backbone.{site_name(number)}": number for number in range(spec.backbone_rows)}
    sites = named | {str(number): number for number in range(len(spec.rows) - 1)}
    placed = {}
    for site in wanted.lower().split(",") if at else ["p5"]:
        if site not in sites:
            raise InputError(
                f"--attention {spec.attention}: {spec.name} has no site '{site}'; choose from "
                f"{', '.join(named)} or a row from 0 to {len(spec.rows) - 2}"
            )
        placed[sites[site]] = block
    return dict(sorted(placed.items()))
