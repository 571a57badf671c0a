"""The thick-restart block Lanczos method, with full reorthogonalization.

`advance_lanczos` is one iteration. `solve_lanczos_eigenpairs` calls it in a loop, and a pipeline
calls it once for each distributed pass.

`scipy.sparse.linalg.eigsh` multiplies one vector per pass over the data, can miss copies of a
repeated eigenvalue, and needs k in advance, whereas here k may depend on the eigenvalues.
"""

import math

from beam_epca.data.arrays import Array
from beam_epca.errors import ConvergenceError, Setting
from beam_epca.linalg.bases import InMemoryBasis
from beam_epca.linalg.krylov import KrylovSubspace, RitzPairs
from beam_epca.linalg.lanczos_convergence import (
    get_threshold,
    has_converged,
    may_omit_ties,
    report_converged_count,
)
from beam_epca.linalg.operators import SymmetricOperator
from beam_epca.linalg.tolerances import ComponentCounter

# The initial number of vectors per matrix product, if products are cheap to start.
LANCZOS_BLOCK_SIZE = 8
# The factor by which the block size grows if an eigenvalue may have more copies than were found.
BLOCK_GROWTH_FACTOR = 4
# The initial capacity of a basis of wide blocks, and the lowest that allows a restart, in blocks.
WIDE_BASIS_BLOCKS = 6
MIN_WIDE_BASIS_BLOCKS = 3
# The basis doubles after this many restarts, since a cluster converges slowly until it fits.
RESTARTS_PER_EXPANSION = 12
# Convergence is checked each time the basis has grown by its size divided by this.
CHECK_INTERVAL_DIVISOR = 24
# The memory of the projected eigenproblem, for each entry of its matrix.
PROJECTED_ENTRY_BYTES = 40


def get_basis_size(max_components: int, block_size: int = LANCZOS_BLOCK_SIZE) -> int:
    """Return the initial capacity of the basis, in vectors, for `max_components` eigenpairs."""
    return 3 * max_components + 6 * max(block_size, LANCZOS_BLOCK_SIZE)


def get_wide_block_size(max_components: int, dimension: int) -> int:
    """Return the block size that needs few products, since one block spans all k eigenvectors.

    The result is `dimension` if the matrix is too small to iterate with such blocks.
    """
    block_size = max_components + max_components // 4 + 2 * LANCZOS_BLOCK_SIZE
    return block_size if dimension >= (MIN_WIDE_BASIS_BLOCKS + 1) * block_size else dimension


def get_wide_basis_size(block_size: int, dimension: int) -> int:
    """Return the initial capacity of a basis of wide blocks, in vectors."""
    return min(WIDE_BASIS_BLOCKS * block_size, dimension - block_size)


def advance_lanczos(
    subspace: KrylovSubspace,
    products: Array,
    count_components: ComponentCounter,
    max_components: int,
) -> RitzPairs | None:
    """Extend `subspace` by one block, and restart it if it is full.

    Args:
        subspace: The state of the iteration, which is modified.
        products: The matrix times the next block of `subspace`. It is overwritten.
        count_components: Returns k, at most `max_components`, for eigenvalue estimates.
        max_components: The upper bound on k.

    Returns:
        All Ritz pairs if the first k have converged, and otherwise None.
    """
    subspace.append_block(products)
    # The next block is stored by now, so a restart need not share the memory with it.
    del products
    is_full = subspace.size + subspace.block_size > subspace.capacity
    if subspace.size < subspace.next_check_size and not is_full:
        return None
    subspace.next_check_size = subspace.size + subspace.size // CHECK_INTERVAL_DIVISOR
    pairs = subspace.compute_ritz_pairs()
    report_converged_count(pairs.values, pairs.residuals, count_components(pairs.values))
    if has_converged(subspace, pairs, count_components):
        return pairs
    if is_full:
        # Retain about half of the basis, and leave capacity for at least two blocks.
        retained_count = max(
            3 * max_components // 2 + LANCZOS_BLOCK_SIZE,
            subspace.capacity // 2 - 2 * LANCZOS_BLOCK_SIZE,
        )
        retained_count = min(retained_count, subspace.capacity - 2 * subspace.block_size)
        threshold = get_threshold(pairs.values, count_components(pairs.values))
        subspace.restart(pairs, retained_count, threshold)
    return None


def extract_eigenpairs(
    subspace: KrylovSubspace, pairs: RitzPairs, count_components: ComponentCounter
) -> tuple[Array, Array]:
    """Return the first k eigenvalues, shape (k,), and eigenvectors, shape (dimension, k)."""
    k = count_components(pairs.values)
    return pairs.values[:k], subspace.basis.extract_vectors(pairs.coefficients[:, :k])


def solve_lanczos_eigenpairs(
    operator: SymmetricOperator,
    count_components: ComponentCounter,
    max_components: int,
    max_restarts: int,
    available_bytes: float = 0,
    has_dense_fallback: bool = False,
    subspace: KrylovSubspace | None = None,
) -> tuple[Array, Array]:
    """Return the k largest eigenpairs of `operator`.

    Args:
        operator: The matrix, with more than `get_basis_size(max_components) + max_components` rows.
        count_components: Returns k, at most `max_components`, for eigenvalue estimates.
        max_components: The upper bound on k.
        max_restarts: The restart limit for each block size.
        available_bytes: The memory that a basis larger than the initial one may use.
        has_dense_fallback: Whether to stop once the dense solver would be faster.
        subspace: An iteration with wide blocks to continue. By default, a new one is started.

    Returns:
        The eigenvalues, shape (k,), descending, and the eigenvectors, shape (dimension, k).

    Raises:
        ConvergenceError: If the eigenpairs do not meet the tolerances.
    """
    dimension = operator.dimension

    def get_max_capacity(vector_bytes: int, block_size: int) -> int:
        max_capacity = min(_fit_capacity(vector_bytes, available_bytes), dimension - block_size)
        if has_dense_fallback:
            max_capacity = min(max_capacity, dimension // 2)
        return max(max_capacity, get_basis_size(max_components))

    def iterate(subspace: KrylovSubspace) -> RitzPairs:
        max_capacity = get_max_capacity(subspace.basis.vector_bytes, subspace.block_size)
        restart_limit = max_restarts
        if has_dense_fallback and max_capacity >= dimension // 2:
            expansion_count = max(0, math.ceil(math.log2(max_capacity / subspace.capacity)))
            restart_limit = min(max_restarts, RESTARTS_PER_EXPANSION * (expansion_count + 1))
        return _iterate_until_converged(
            operator, subspace, count_components, max_components, restart_limit, max_capacity
        )

    if subspace:
        return extract_eigenpairs(subspace, iterate(subspace), count_components)

    # One vector could not distinguish a single eigenvalue from a cluster.
    block_size = min(LANCZOS_BLOCK_SIZE, max(max_components, 2))
    while True:
        basis = InMemoryBasis(dimension)
        capacity = min(
            get_basis_size(max_components, block_size),
            get_max_capacity(basis.vector_bytes, block_size),
        )
        subspace = KrylovSubspace.create(basis, block_size, capacity)
        pairs = iterate(subspace)
        is_max_block_size = block_size >= max_components
        if is_max_block_size or not may_omit_ties(pairs.values, block_size, count_components):
            return extract_eigenpairs(subspace, pairs, count_components)
        del subspace, basis
        block_size = min(BLOCK_GROWTH_FACTOR * block_size, max_components)


def _fit_capacity(vector_bytes: int, available_bytes: float) -> int:
    """Return the largest basis size whose vectors and projected eigenproblem fit in the bytes."""
    discriminant = vector_bytes**2 + 4 * PROJECTED_ENTRY_BYTES * max(available_bytes, 0)
    return int((math.sqrt(discriminant) - vector_bytes) / (2 * PROJECTED_ENTRY_BYTES))


def _iterate_until_converged(
    operator: SymmetricOperator,
    subspace: KrylovSubspace,
    count_components: ComponentCounter,
    max_components: int,
    max_restarts: int,
    max_capacity: int,
) -> RitzPairs:
    """Iterate until the first k Ritz pairs converge, and return all Ritz pairs."""
    next_expansion = RESTARTS_PER_EXPANSION
    while subspace.restart_count < max_restarts:
        if subspace.restart_count >= next_expansion and subspace.capacity < max_capacity:
            subspace.expand_capacity(min(2 * subspace.capacity, max_capacity))
            next_expansion = subspace.restart_count + RESTARTS_PER_EXPANSION
        # The product is not named here, so that `advance_lanczos` can free it.
        pairs = advance_lanczos(
            subspace,
            operator.matmat(subspace.basis.get_next_block()),
            count_components,
            max_components,
        )
        if pairs:
            return pairs
    raise ConvergenceError(
        f"the Lanczos solver did not converge in {max_restarts} restarts with a basis of "
        f"{subspace.capacity} vectors. Increase ",
        Setting("max_restarts"),
        ", or increase ",
        Setting("memory"),
        " to allow a larger basis or the dense solver",
    )
