from reference import acrobot as acrobot
from reference import cartpole as cartpole
from reference import forager as forager
from reference import mountain_car as mountain_car
from reference import pendulum as pendulum
