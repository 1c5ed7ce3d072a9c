"""Methods that read a series one step at a time, in constant time and memory."""

from postbayes.streaming.changepoints.detector import ChangepointDetector
from postbayes.streaming.changepoints.engine import ChangepointInfo, ChangepointState
from postbayes.streaming.changepoints.result import ChangepointFit
from postbayes.streaming.kalman.filters import EnsembleKalmanFilter, KalmanFilter
from postbayes.streaming.kalman.result import KalmanResult
from postbayes.streaming.kalman.state import EnsembleState, KalmanInfo, KalmanState

__all__ = [
    "ChangepointDetector",
    "ChangepointFit",
    "ChangepointInfo",
    "ChangepointState",
    "EnsembleKalmanFilter",
    "EnsembleState",
    "KalmanFilter",
    "KalmanInfo",
    "KalmanResult",
    "KalmanState",
]
