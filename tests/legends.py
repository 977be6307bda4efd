"""Whether a legend covers anything, judged from rendered pixels."""

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg


def assert_legends_cover_nothing(figure):
    """With the legends hidden, the figure is blank where they were, and they lie inside it."""
    canvas = FigureCanvasAgg(figure)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    legends = [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]
    assert legends
    boxes = [legend.get_window_extent().frozen() for legend in legends]
    for legend in legends:
        legend.set_visible(False)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3]
    for box in boxes:
        left, bottom, right, top = box.padded(-1).extents.round().astype(int)
        assert min(left, bottom) >= 0 and right <= pixels.shape[1] and top <= pixels.shape[0]
        assert (pixels[bottom:top, left:right] == 255).all()
