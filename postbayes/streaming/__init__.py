"""Methods that read a series one step at a time, in constant time and memory."""

from postbayes.streaming.kalman.filters import EnsembleKalmanFilter, KalmanFilter
from postbayes.streaming.kalman.result import KalmanResult
from postbayes.streaming.kalman.state import EnsembleState, KalmanInfo, KalmanState

__all__ = [
    "EnsembleKalmanFilter",
    "EnsembleState",
    "KalmanFilter",
    "KalmanInfo",
    "KalmanResult",
    "KalmanState",
]
