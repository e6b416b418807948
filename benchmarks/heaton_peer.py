"""GPBoost's fit and predictions for `benchmarks.heaton`, as a program of its own.

It reads train.csv and test.csv in the current folder, and writes the forecasts to peer.csv.
"""

import gpboost
import numpy as np


def main() -> None:
    train, test = (np.loadtxt(f"{x}.csv", delimiter=",", skiprows=1) for x in ("train", "test"))
    # Coordinates far from zero would make the trend ill-conditioned.
    train[:, :2], test[:, :2] = (each[:, :2] - train[:, :2].mean(axis=0) for each in (train, test))
    trend, new_trend = (np.insert(each[:, :2], 0, 1, axis=1) for each in (train, test))
    model = gpboost.GPModel(
        gp_coords=train[:, :2],
        cov_function="exponential",
        gp_approx="vecchia",
        num_neighbors=20,
        num_parallel_threads=1,
    )
    model.fit(y=train[:, 2].copy(), X=trend)
    found = model.predict(gp_coords_pred=test[:, :2], X_pred=new_trend, predict_var=True)
    np.savetxt("peer.csv", np.column_stack([found["mu"], np.sqrt(found["var"])]), delimiter=",")
    noise, variance, length = np.ravel(model.get_cov_pars(format_pandas=False))[:3]
    print(f"range {2 * length:.3g}, sd {variance**0.5:.3g}, noise_sd {noise**0.5:.2g}")


if __name__ == "__main__":
    main()
