"""One HTML file that shows an attribution graph, and works offline."""

from hookline.pages.graph.writing import GRAPH, graph_frame, graph_page

__all__ = ["GRAPH", "graph_frame", "graph_page"]
