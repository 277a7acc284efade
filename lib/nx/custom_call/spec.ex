defmodule EXLA.CustomCall.Spec do
  @moduledoc """
  How `EXLA.CustomCall` calls a native handler.

    * `:call_target_name` - the name that the handler was registered under
    * `:attributes` - names and values for the handler, as below
    * `:operand_element_types` - a type to convert each operand to, or `:default`

  The handler gets its operands and results in row-major order.

  ## Attributes

  | Attribute | The handler gets |
  |---|---|
  | `flag: true`, `label: "text"` | a boolean, a string |
  | `count: 3`, `factor: 0.5` | an `s64`, an `f64` |
  | `factor: {0.5, {:f, 32}}` | a number of that type: an integer, `f32` or `f64` |
  | `axes: {[0, 2], {:s, 64}}` | an array of that type |
  | `{"count", "3 : i32"}` | the number that the MLIR text stands for |
  | `{"axes", "array<i64: 0, 2>"}`, `{"axes", "dense<[0, 2]> : tensor<2xi64>"}` | that array |

  The last two rows are how the Hex package writes attributes. They need a name that is a string, and
  text that has a type. Any other string reaches the handler as it is, `"true"` too.
  """

  alias EXLA.{Client, Native, NIF}

  @enforce_keys [:call_target_name]
  defstruct [:call_target_name, attributes: [], operand_element_types: :default]

  @type t :: %__MODULE__{
          call_target_name: String.t(),
          attributes: [{atom | String.t(), term}],
          operand_element_types: :default | [Nx.Type.t()]
        }

  @doc """
  Registers the function `symbol` of a shared library as the handler called `name`, for the plugin
  of `client`.

  The function must be an `XLA_FFI_Handler`. It runs inside the VM, so it is trusted like a NIF.
  """
  @spec register(String.t(), Path.t(), String.t(), atom | Client.t()) :: :ok
  def register(name, library, symbol, client \\ :host) do
    Native.call!(&NIF.client_register(&1, Client.fetch!(client).ref, name, library, symbol))
  end
end
