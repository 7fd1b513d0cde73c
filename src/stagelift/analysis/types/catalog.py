"""What the functions, methods and attributes of NumPy and the frameworks give, by name."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Stands for NumPy where it is handed over as the array namespace of NumPy examples.
EXAMPLE_NAMESPACE = "<arrays>"

FRAMEWORKS = {
    **dict.fromkeys(("jax", "jaxlib", "flax", "equinox", "optax", "jaxtyping", "chex"), "jax"),
    **dict.fromkeys(("tensorflow", "tf_keras"), "tensorflow"),
    **dict.fromkeys(("keras", EXAMPLE_NAMESPACE), ""),
    "torch": "torch",
}
TENSOR_CLASSES = _names("Array ArrayImpl ndarray Tracer Tensor Parameter Variable EagerTensor")

# Functions in these modules give tensors, unless a table below says otherwise.
ARRAY_MODULES = _names("""
    numpy lax nn random scipy linalg fft special math functional ops signal image strings _C
    linen stats activations bitwise ufuncs lax_numpy reductions
""")
# These compute with tensors too, but nothing says what each function or object gives.
COMPUTING_MODULES = _names("""
    optax tree tree_util tree_utils flatten_util losses func utils autograd data nnx
""")
LAYER_MODULES = _names("nn linen nnx layers")
OBJECT_MODULES = LAYER_MODULES | _names("distributions keras GradientTape TensorArray")
DESCRIBERS = _names("structure tree_structure register_forward_hook watch extra_repr")
WEIGHT_LISTS = _names("parameters buffers")
SOURCES = WEIGHT_LISTS | _names("sample rsample entropy read stack range")  # need no tensor
PYTHON_MODULES = _names("config dtypes cuda backends distributed compiler version sharding typing")

METADATA = _names("""
    shape ndim dtype size device itemsize nbytes requires_grad is_cuda is_leaf is_sparse layout
    is_nested is_meta is_quantized sharding aval weak_type names name
""")
VIEWS = _names("T mT H mH real imag data at grad")
# Of a variable, and of the named results of `topk`, `eigh` and the like.
PARTS = _names("value values indices counts eigenvalues eigenvectors logabsdet solution U S Vh Q R")
WEIGHTS = _names("weight bias kernel embedding running_mean running_var logits probs")
SIZES = _names("""
    ndim size dim numel nelement ndimension element_size itemsize nbytes get_device axis_size
""")
STATIC = _names("""
    shape stride dtype result_type promote_types issubdtype isdtype can_cast finfo iinfo isscalar
    iscomplexobj isrealobj iterable broadcast_shapes devices device device_count default_backend
    local_devices local_device_count process_index process_count eval_shape typeof no_grad
    enable_grad inference_mode autocast named_scope manual_seed executing_eagerly name_scope
    get_shape as_dtype ShapeDtypeStruct TensorSpec TensorShape Size Generator type backward
    data_ptr storage_offset
""")
# These read a tensor's value into Python.
READS = {"item": "number", "is_nonzero": "bool", "tolist": "list", "numpy": "array"}
TORCH_READS = _names("equal allclose")
SEVERAL = _names("""
    split array_split hsplit vsplit dsplit tensor_split chunk unbind unstack meshgrid eig eigh svd
    qr lu lu_factor lstsq slogdet top_k topk kthvalue mode cummax cummin aminmax std_mean var_mean
    nonzero unique unique_counts unique_inverse unique_all unique_consecutive histogram divmod
    modf frexp gradient broadcast_arrays broadcast_tensors unravel_index triu_indices tril_indices
    diag_indices ix_ moments cho_factor grad gradients scan while_loop fori_loop cond switch map
    associative_scan stop_gradient device_put block_until_ready device_get sort_key_val vjp jvp
    atleast_1d atleast_2d atleast_3d apply_updates optimization_barrier psum pmean indices
""")
TORCH_PAIRS = _names("max min median nanmedian sort")  # with a dimension, also give indices
REDUCTIONS = _names("""
    sum mean prod max min amax amin any all std var norm argmax argmin median count_nonzero vdot
    reduce_sum reduce_mean reduce_prod reduce_max reduce_min reduce_any reduce_all logsumexp
""")
ELEMENTWISE = _names("""
    abs absolute sqrt rsqrt square exp expm1 log log1p log2 sin cos tan tanh sigmoid relu gelu sign
    floor ceil isnan isinf isfinite is_nan is_finite logical_not negative zeros_like ones_like
    astype cast float double half long int bool clone detach contiguous copy asarray to cpu
""")
CREATORS = _names("zeros ones empty full rand randn fill")  # the shape comes first
NUMPY_CREATORS = CREATORS | _names("array asarray arange linspace eye identity stack concatenate")
JOINERS = _names("concatenate concat cat append hstack vstack")
DATA_DEPENDENT_SHAPE = _names("nonzero flatnonzero argwhere unique extract compress")
NO_GRADIENT = _names("""
    detach data argmax argmin argsort any all isnan isinf isfinite long int bool zeros_like
    ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_full new_empty
    tensor eq ne lt le gt ge nonzero grad multinomial
""")
METHODS = (
    REDUCTIONS
    | ELEMENTWISE
    | SIZES
    | _names("""
        reshape ravel flatten squeeze unsqueeze transpose swapaxes permute view dot matmul clip
        clamp round cumsum cumprod argsort take repeat expand trace diagonal conj item tolist
        numpy pow softmax nonzero
    """)
)
SAME_LAYER = _names("to train eval cpu cuda float half double requires_grad_")
LAYER_METHODS = SAME_LAYER | WEIGHT_LISTS
LAYER_METHODS |= _names("register_buffer register_parameter add_module add_weight param init apply")
APPLY_OPTIONS = _names("rngs method mutable capture_intermediates")
# Layers that give one tensor. Others may give several.
SIMPLE_LAYERS = ("Linear", "Dense", "Conv", "Norm", "Embed", "Dropout", "LU", "Tanh", "Sigmoid")
CONSTANTS = _names("pi e tau inf nan euler_gamma")

# Python's own decorators that leave what a function gives as it is.
PLAIN_DECORATORS = _names("""
    wraps lru_cache cache dataclass abstractmethod final contextmanager override
""")
# Context managers that let every exception through.
PLAIN_MANAGERS = _names("""
    open no_grad enable_grad inference_mode autocast named_scope name_scope GradientTape
""")
# What these modules give differs from one call to the next.
IMPURE = _names("random time datetime secrets uuid os")
