"""What longitude, latitude and degrees are called in the headings of European tables.

The words are in lower case and without accents.
"""

_PAIRS = (
    "lon:lat long:lat lng:lat londd:latdd longdd:latdd xlon:ylat xlong:xlat longitude:latitude "
    "longitud:latitud longitudine:latitudine langengrad:breitengrad laengengrad:breitengrad "
    "lengtegraad:breedtegraad længdegrad:breddegrad laengdegrad:breddegrad lengdegrad:breddegrad "
    "langdgrad:breddgrad pituusaste:leveysaste pikkuskraad:laiuskraad boylam:enlem "
    "langdegrad:breddegrad долгота:широта довгота:широта"
)
_PAIRS_THAT_ARE_ALSO_SIZES = (
    "lange:breite laenge:breite lengte:breedte længde:bredde lengde:bredde pituus:leveys "
    "długosc:szerokosc dlugosc:szerokosc delka:sirka dlzka:sirka hosszusag:szelesseg "
    "duzina:sirina dolzina:sirina μηκος:πλατος дължина:ширина"
)


def _by_axis(pairs: str) -> dict[str, set[str]]:
    east, north = zip(*(pair.split(":") for pair in pairs.split()), strict=True)
    return {"x": set(east), "y": set(north)}


ANGLES = _by_axis(_PAIRS)
"""The names of longitude, under "x", and of latitude, under "y"."""
ANGLES_OR_SIZES = _by_axis(_PAIRS_THAT_ARE_ALSO_SIZES)
"""Likewise, but these also mean length and width."""
DEGREES = {
    *("°", "º", "deg", "degree", "degrees", "dd", "decdeg", "wgs", "grad", "dezimalgrad"),
    *("grader", "graden", "gradi", "grados", "graus", "degre", "degres", "stopnie"),
}
"""The names of the unit."""
