"""The graph of the tubes in an image of any size, with their lengths and radii.

Workers trace fixed tiles into segments (`tracing`). The driver joins those into one graph
(`graph`), from which come the totals, the table of branches and the graph's file.
"""
