## This scene holds eight courts, and answers a trainer in the protocol of Godot RL Agents.
## A game of your own would use that plugin's Sync node in place of this script.
## With --policy=FILE.gd it needs no trainer, and pilot.gd plays with that exported policy.
extends Node2D

const Court := preload("res://court.gd")
const Pilot := preload("res://pilot.gd")
const COURTS := 8

var _options := {"port": 11008, "env_seed": 0, "speedup": 1, "action_repeat": 8, "episodes": 0}
var _pilot: Pilot
var _courts := []
var _trainer := StreamPeerTCP.new()
var _ticks_left := 0
var _has_acted := false


func _ready() -> void:
	for argument in OS.get_cmdline_args():
		var parts := argument.trim_prefix("--").split("=")
		if parts.size() == 2 and parts[0] in _options:
			_options[parts[0]] = parts[1].to_float()
		elif argument.begins_with("--policy="):
			_pilot = Pilot.new(argument.trim_prefix("--policy="))
	seed(int(_options.env_seed))
	Engine.time_scale = _options.speedup
	Engine.physics_ticks_per_second = roundi(60 * _options.speedup)  # so that a tick is 1/60 s of the game
	for index in COURTS:
		var court := Court.new()
		court.position = Vector2(index % 4, floori(index / 4.0)) * Court.SIZE
		court.restart()
		add_child(court)
		_courts.append(court)
	if not _pilot:
		_connect()
	elif not _pilot.policy:
		_quit(1)


func _connect() -> void:
	_trainer.connect_to_host("127.0.0.1", int(_options.port))
	while _trainer.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		_trainer.poll()
	_trainer.set_no_delay(true)


func _physics_process(seconds: float) -> void:
	if _ticks_left == 0:
		if _pilot:
			_play()
		else:
			_exchange()
		_ticks_left = int(_options.action_repeat)
	_ticks_left -= 1
	for court in _courts:
		court.advance(seconds)


## Lets the pilot decide for every court. With --episodes=N, prints its mean return in N, and quits.
func _play() -> void:
	for court in _courts:
		_pilot.decide(court)
		if _options.episodes and _pilot.episodes >= _options.episodes:
			print("Mean return in %d episodes: %.3f" % [_pilot.episodes, _pilot.reward / _pilot.episodes])
			_quit(0)
			return


func _exchange() -> void:
	if _has_acted:
		_send_step()
	while _answer(_receive()):
		pass


func _quit(status: int) -> void:
	set_physics_process(false)
	get_tree().quit(status)


## Returns whether the game must wait for another message.
func _answer(message: Dictionary) -> bool:
	match message.type:
		"env_info":
			_send({
				"type": "env_info",
				"n_agents": COURTS,
				"observation_space": {"obs": {"size": [5], "space": "box"}},
				"action_space": {
					"move": {"size": 1, "action_type": "continuous"},
					"shield": {"size": 2, "action_type": "discrete"},
				},
			})
		"reset":
			for court in _courts:
				court.restart()
			_send({"type": "reset", "obs": _observations()})
		"action":
			for index in COURTS:
				_courts[index].move = message.action[index].move[0]
				_courts[index].shield = message.action[index].shield > 0
			_has_acted = true
			return false
		"close":
			_quit(0)
			return false
	return true


func _send_step() -> void:
	var step := {"type": "step", "reward": [], "done": [], "info": []}
	for court in _courts:
		step.reward.append(court.reward)
		step.done.append(court.done)
		step.info.append({"metrics": {"caught": court.caught}} if court.done else {})
		court.begin_decision()
	step.obs = _observations()
	_send(step)


func _observations() -> Array:
	return _courts.map(func(court): return {"obs": court.observe()})


func _send(message: Dictionary) -> void:
	_trainer.put_utf8_string(JSON.stringify(message, "", false))


func _receive() -> Dictionary:
	while _trainer.poll() == OK and _trainer.get_status() == StreamPeerTCP.STATUS_CONNECTED:
		if _trainer.get_available_bytes() > 0:
			return JSON.parse_string(_trainer.get_utf8_string())
		OS.delay_usec(20)
	return {"type": "close"}
