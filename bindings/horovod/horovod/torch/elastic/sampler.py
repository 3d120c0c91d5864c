from roundel.torch.elastic import ElasticSampler

__all__ = ["ElasticSampler"]
