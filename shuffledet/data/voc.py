"""Pascal VOC: an XML file for each image, with named boxes in pixels."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from shuffledet.data.labels import MAX_LABEL_BYTES, Entry, Label, class_name, flag, number, recorded_size
from shuffledet.files import FileError, read_bytes
from shuffledet.structures import Finding


def read(entry: Entry, findings: list[Finding]) -> None:
    root = _parse(str(entry.file))
    if root.tag != "annotation":
        raise ValueError(f"is not Pascal VOC: it starts with <{root.tag}> instead of <annotation>")
    if (size := root.find("size")) is not None:
        entry.size = recorded_size(_text(size, "width"), _text(size, "height"))
    for element in root.iter("object"):
        line = int(element.attrib["line"])
        try:
            entry.labels.append(_label(line, element))
        except ValueError as error:
            findings.append(entry.finding("error", line, str(error)))


def _label(line: int, element: Element) -> Label:
    # Only direct children count: a <part>, such as a person's hand, has a name and a box of its own.
    name, box = class_name(element.findtext("name")), element.find("bndbox")
    if not name or box is None:
        raise ValueError(f"the object has no <{'bndbox' if name else 'name'}>")
    x1, y1, x2, y2 = (number(_text(box, tag), f"<{tag}>") for tag in ("xmin", "ymin", "xmax", "ymax"))
    return Label(line, name, (x1, y1, x2, y2), ignored=flag(_text(element, "difficult"), "<difficult>"))


def _text(element: Element, tag: str) -> str | None:
    return element.findtext(tag, "").strip() or None


def _parse(file: str) -> Element:
    """The file's tree, with each element's line as an attribute, which ElementTree's parser would lose."""
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def refuse_entity(*_: object) -> None:
        raise ValueError("it declares an entity, which a label file never needs")

    parser.buffer_text = True
    parser.StartElementHandler = lambda tag, _: builder.start(tag, {"line": str(parser.CurrentLineNumber)})
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    content = read_bytes(file, MAX_LABEL_BYTES)
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        message = f"is not valid XML: {expat.ErrorString(error.code)} at column {error.offset + 1}"
        if not content.isascii():
            message += "; check that it is saved as UTF-8"
        raise FileError(file, message, error.lineno) from None
    except (ValueError, LookupError) as error:  # also an encoding that expat does not know
        raise FileError(file, f"cannot be read as XML: {error}", parser.CurrentLineNumber) from None
    return builder.close()
