"""Select fallback fonts for the characters that the configured font lacks."""

from matplotlib import rcParams
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

_BUNDLED_FAMILY = "DejaVu Sans"


def select_font_families(text: str) -> tuple[list[str], str]:
    """Return the configured font families plus the fallbacks that `text` needs, and the characters no font has."""
    families = list(rcParams["font.family"])
    missing_characters = {character for character in text if character.isprintable() and not character.isspace()}
    for family in families:
        missing_characters -= _find_supported_characters(family, missing_characters)
    if not missing_characters:
        return families, ""
    for family in _list_installed_families():
        if supported_characters := _find_supported_characters(family, missing_characters):
            families.append(family)
            missing_characters -= supported_characters
        if not missing_characters:
            break
    return families, "".join(sorted(missing_characters))


def _find_supported_characters(family: str, characters: set[str]) -> set[str]:
    charmap = get_font(findfont(FontProperties(family=[family]))).get_charmap()
    return {character for character in characters if ord(character) in charmap}


def _list_installed_families() -> list[str]:
    """List the families in a deterministic order, so that the same labels always get the same font."""
    regular_fonts = [font for font in fontManager.ttflist if font.style == "normal" and font.weight in (400, "normal")]
    # The Last Resort font has only placeholder boxes.
    families = {font.name for font in regular_fonts if not font.name.startswith("Last Resort")}
    return sorted(families, key=lambda family: (family != _BUNDLED_FAMILY, "Sans" not in family, family))
