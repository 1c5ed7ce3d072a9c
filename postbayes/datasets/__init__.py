"""Small real data sets that ship with the package and never touch the network."""

from postbayes.datasets.tables import nile, phone_calls, protein_network, proteins, stars

__all__ = ["nile", "phone_calls", "protein_network", "proteins", "stars"]
