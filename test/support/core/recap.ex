defmodule EXLA.Test.Recap do
  @moduledoc false
  # An ExUnit formatter that repeats each failure after the suite, so that the end of a log names it.

  use GenServer

  @impl true
  def init(options) do
    ExUnit.after_suite(fn _ ->
      Enum.each(Application.get_env(:ex_unit, __MODULE__, []), &IO.puts/1)
    end)

    {:ok, options[:seed]}
  end

  @impl true
  def handle_cast({event, %{state: {:failed, failures}} = subject}, seed) do
    earlier = Application.get_env(:ex_unit, __MODULE__, [])

    format =
      case event do
        :test_finished -> &ExUnit.Formatter.format_test_failure/5
        :module_finished -> &ExUnit.Formatter.format_test_all_failure/5
      end

    report = format.(subject, failures, length(earlier) + 1, 100, fn _, text -> text end)
    report = "Failed with --seed #{seed}:\n" <> String.slice(report, 0, 1500)
    Application.put_env(:ex_unit, __MODULE__, earlier ++ [report])
    {:noreply, seed}
  end

  def handle_cast(_event, seed), do: {:noreply, seed}
end
