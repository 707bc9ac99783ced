# The store's accounts, and the buckets or prefixes that each may use.
upload: {write: [images]}
pipeline: {read: [images], write: [store]}
mlflow: {write: [otoflow-models]}
predictor: {read: [otoflow-models], write: [store/feedback, store/monitoring]}
