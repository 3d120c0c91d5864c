from roundel.keras import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
