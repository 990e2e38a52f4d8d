"""Several processes that train one model: who they are, and how their steps exchange tensors."""
