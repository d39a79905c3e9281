"""Names that mean something to one renderer or another, and what a reader of Markdown sees."""

from xml.etree import ElementTree

from markdown_it import MarkdownIt

AWKWARD = ("a|<img src=x>", "b\r# head", "~~c~~ &lt;", "\x1b[31md", "$e^$ {f}", "_g_ [h](i) ```", "[/bold]j:smile:")


def rendered(text):
    """Each element's tag and its own text, in order, with GitHub's tables and strikethrough as in Prefect."""
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    _, *elements = ElementTree.fromstring(f"<body>{html}</body>").iter()
    return [(element.tag, (element.text or "").strip()) for element in elements]
