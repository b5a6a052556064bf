from reference import acrobot as acrobot
from reference import bucket_brigade as bucket_brigade
from reference import cartpole as cartpole
from reference import connect_four as connect_four
from reference import forager as forager
from reference import leduc as leduc
from reference import mountain_car as mountain_car
from reference import pendulum as pendulum
