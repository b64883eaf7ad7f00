## A court is one agent's game. A ball falls and bounces off the walls, and the paddle is to catch the green
## ones and let the red ones pass. Raising the shield lets a ball pass even if it meets the paddle.
extends Node2D

const SIZE := 200.0
const PADDLE_SPEED := 1.6  # in widths of the court a second
const REACH := 0.1

var move := 0.0
var shield := false
var reward := 0.0  # since the last decision
var done := false
var caught := false

var _paddle := 0.5
var _ball := Vector2.ZERO
var _velocity := Vector2.ZERO
var _is_green := true


func restart() -> void:
	_ball = Vector2(randf(), 0.0)
	_velocity = Vector2(randf_range(-0.4, 0.4), 0.8)
	_is_green = randf() < 0.7


## Clears the outcome of the last decision, and drops a new ball if that ended an episode.
func begin_decision() -> void:
	if done:
		restart()
	reward = 0.0
	done = false


func observe() -> Array:
	return [_ball.x - _paddle, _ball.y, _velocity.x, _paddle, 1.0 if _is_green else -1.0]


func advance(seconds: float) -> void:
	if done:
		return
	_paddle = clampf(_paddle + move * PADDLE_SPEED * seconds, 0.0, 1.0)
	_ball += _velocity * seconds
	if _ball.x < 0.0 or _ball.x > 1.0:
		_velocity.x = absf(_velocity.x) * signf(0.5 - _ball.x)
	if _ball.y >= 1.0:
		caught = absf(_ball.x - _paddle) < REACH and not shield
		reward += (1.0 if _is_green else -1.0) if caught else 0.0
		done = true
	queue_redraw()


func _draw() -> void:
	draw_rect(Rect2(0, 0, SIZE, SIZE), Color.DIM_GRAY, false)
	draw_circle(_ball * SIZE, 6.0, Color.LIME_GREEN if _is_green else Color.TOMATO)
	var paddle := Rect2((_paddle - REACH) * SIZE, SIZE - 8.0, 2.0 * REACH * SIZE, 8.0)
	draw_rect(paddle, Color.SKY_BLUE if shield else Color.WHITE)
