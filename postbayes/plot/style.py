"""The book's one matplotlib style, and one colour for each method."""

from collections.abc import Mapping
from types import MappingProxyType

# Any two stay distinct under protanopia, deuteranopia and tritanopia.
COLORS: Mapping[str, str] = MappingProxyType(
    {
        "data": "#555555",
        "outlier": "#D55E00",
        "truth": "#000000",
        "bayes": "#E69F00",
        "student_t": "#CC79A7",
        "beta": "#009E73",
        "gamma": "#56B4E9",
        "log_gamma": "#0072B2",
        "hellinger": "#661100",
        "mmd": "#332288",
        "power": "#785EF0",
        "prior": "#C8C8C8",
        "optimistic": "#F0E442",
        "plug_in": "#AA5533",
        "score_matching": "#8B00FF",
        "kernel_stein": "#5D175D",
        "energy": "#A28BFF",
        "abc": "#B9A25D",
        "weighted": "#5D17B9",
        "gate": "#FF748B",
        "renyi": "#9D4E89",
        "chi_squared": "#14004E",
        "total_variation": "#764E3B",
        "wasserstein": "#3B2727",
        "martingale": "#D200B4",
        "oriented": "#32002D",
    }
)

_CYCLE = ("log_gamma", "bayes", "beta", "student_t", "gamma", "power", "hellinger", "mmd")


def use_style() -> None:
    """Give all later matplotlib figures the book's style.

    This changes ``matplotlib.rcParams``. To confine it, call it inside ``matplotlib.rc_context()``.
    Text stays legible on a phone while a figure is at most about 7 inches wide.

    Examples
    --------
    >>> import matplotlib
    >>> import postbayes as pb
    >>> with matplotlib.rc_context():
    ...     pb.plot.use_style()
    ...     matplotlib.rcParams["figure.figsize"]
    [6.4, 3.8]
    """
    import matplotlib.style

    matplotlib.style.use(
        {
            "figure.figsize": (6.4, 3.8),
            "figure.dpi": 150,
            "figure.constrained_layout.use": True,
            # Opaque, so that dark lines and text stay readable on a dark page.
            "figure.facecolor": "white",
            "axes.facecolor": "white",
            "savefig.transparent": False,
            "font.size": 12,
            "axes.titlesize": 12,
            "axes.titlelocation": "left",
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.prop_cycle": f"cycler(color={[COLORS[name] for name in _CYCLE]})",
            "xtick.labelsize": 11,
            "ytick.labelsize": 11,
            "legend.fontsize": 11,
            "legend.frameon": False,
            "lines.linewidth": 2,
            "lines.markersize": 5,
        }
    )
