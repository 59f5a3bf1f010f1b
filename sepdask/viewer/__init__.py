"""The napari plug-in and `sepdask view`. Only widget, canvas, brush and window import napari."""
