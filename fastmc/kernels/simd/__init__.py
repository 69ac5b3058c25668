"""SIMD types for Numba: vectors of lanes, bit planes, and their loads and stores."""
