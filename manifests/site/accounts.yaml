# The store's accounts, and the buckets or prefixes that each may use.
upload: {write: [images, models]}
site: {read: [images], write: [store, feedback]}
predictor: {read: [models], write: [feedback]}
