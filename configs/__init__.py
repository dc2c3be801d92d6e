"""The stock training configs, installed as `batchicl.configs`."""
