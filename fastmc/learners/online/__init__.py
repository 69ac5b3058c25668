"""Prediction and control that update after each episode or step, by a step size or a user rule."""
