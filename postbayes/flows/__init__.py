"""Beliefs that are clouds of particles, moved by a Wasserstein gradient flow."""

from postbayes.flows.method import ParticleFlow
from postbayes.flows.oriented import PredictivelyOrientedPosterior
from postbayes.flows.result import ParticlePosterior

__all__ = ["ParticleFlow", "ParticlePosterior", "PredictivelyOrientedPosterior"]
