// What every backend defines, and its table. Each includes this within its own namespace, after
// backend.h and its own `kGpu`.

void segment_reduce(Workspace& workspace, const SegmentReduceArgs& args);
void segment_grad(Workspace& workspace, const SegmentGradArgs& args);
void compute_row_norms(Workspace& workspace, const ExampleBatch& examples, double* norms);
void compute_weighted_row_sums(Workspace& workspace, const ExampleBatch& examples,
                               const double* weights);
void compute_clipped_row_sums(Workspace& workspace, const ExampleBatch& examples, ClipLimit limit);
void add_noise(Workspace& workspace, const NoiseArgs& noise);
void pad_indices(Workspace& workspace, const PaddingArgs& args);
void recurrent_forward(Workspace& workspace, const RecurrentForwardArgs& args);
void recurrent_backward(Workspace& workspace, const RecurrentBackwardArgs& args);
void add_gram_norms(Workspace& workspace, const GramNorms& job);
void compute_factor_norms(Workspace& workspace, const FactorNormsArgs& args);
void compute_layer_norm_grads(Workspace& workspace, const LayerNormGrads& job);
void classify_norms(Workspace& workspace, const ClassifyNormsArgs& args);
void add_fallback_norms(Workspace& workspace, const FallbackGrads& job, FallbackNorms norms);
void compute_clip_factors(Workspace& workspace, const ClipFactorsArgs& args);
void scale_examples(Workspace& workspace, const ScaleExamplesArgs& args);
void add_fallback_grads(Workspace& workspace, const FallbackGrads& job, const double* factors);

inline constexpr Backend kBackend{.segment_reduce = segment_reduce,
                                  .segment_grad = segment_grad,
                                  .compute_row_norms = compute_row_norms,
                                  .compute_weighted_row_sums = compute_weighted_row_sums,
                                  .compute_clipped_row_sums = compute_clipped_row_sums,
                                  .add_noise = add_noise,
                                  .pad_indices = pad_indices,
                                  .recurrent_forward = recurrent_forward,
                                  .recurrent_backward = recurrent_backward,
                                  .add_gram_norms = add_gram_norms,
                                  .compute_factor_norms = compute_factor_norms,
                                  .compute_layer_norm_grads = compute_layer_norm_grads,
                                  .classify_norms = classify_norms,
                                  .add_fallback_norms = add_fallback_norms,
                                  .compute_clip_factors = compute_clip_factors,
                                  .scale_examples = scale_examples,
                                  .add_fallback_grads = add_fallback_grads,
                                  .gpu = kGpu};
