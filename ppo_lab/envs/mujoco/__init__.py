"""Steps all copies of one of Gymnasium's MuJoCo tasks at once, with the bytes that Gymnasium gives.

Start at `vec_env.py`. Only `simulations.py` needs the mujoco package.
"""
